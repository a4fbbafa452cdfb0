//! Reads recorded requests from a file, a folder or S3.

use std::{io::Read, path::Path};

use berth_codec::replay::{Recorded, Traffic};
use berth_config::{Settings, replay::ReplaySettings};
use berth_core::{
    bad_input,
    compression::Compression,
    error::{Error, Kind, Place, Result},
    units::Size,
};
use berth_serve::registry::blocking;
use berth_store::Store;

/// They are all held in memory.
const MAX_SIZE: Size = Size(1 << 30);

/// Those that a command wants. None of its outputs may be their file.
pub async fn read(
    source: &str,
    wanted: &ReplaySettings,
    settings: &Settings,
) -> Result<Vec<Recorded>> {
    let real = |path: &Path| path.canonicalize().ok();
    for (flag, file) in [("save", &wanted.save), ("report", &wanted.report)] {
        if file.as_deref().and_then(real).is_some_and(|file| Some(file) == real(source.as_ref())) {
            return Err(bad_input!("--{flag} would write over the requests; name another file"));
        }
    }
    read_first(source, wanted.limit, settings).await
}

pub async fn read_first(source: &str, limit: usize, settings: &Settings) -> Result<Vec<Recorded>> {
    let store = Store::new(settings.cache_dir.clone(), settings.cache_size);
    let source = source.to_owned();
    blocking(move || {
        let mut traffic = Traffic::default();
        let mut size = 0;
        for file in store.files(&source)? {
            if traffic.count() >= limit && !traffic.lacks_replies(limit) {
                break;
            }
            let path = Path::new(&file.source);
            let allow = |more: usize| check_size(size + more);
            allow(file.size as usize)?;
            let mut bytes = Vec::new();
            let mut stream = store.open(&file)?.stream(0).take(MAX_SIZE.0 + 1);
            stream.read_to_end(&mut bytes).map_err(|error| Error::io(path, error))?;
            let located = |error: Error| error.at(Place::File(path.into()));
            let bytes = match Compression::recognise(&bytes) {
                Some(compression) => compression.expand(&bytes, allow).map_err(located)?,
                None => bytes.into(),
            };
            size += bytes.len();
            check_size(size)?;
            traffic.add_file(&file.name, &bytes).map_err(located)?;
        }
        let mut requests = traffic.finish();
        requests.truncate(limit);
        if requests.is_empty() {
            return Err(bad_input!("{source} holds no requests"));
        }
        Ok(requests)
    })
    .await
}

fn check_size(size: usize) -> Result<()> {
    if size as u64 > MAX_SIZE.0 {
        let error = Error::new(Kind::TooLarge, format!("the requests take over {MAX_SIZE}"));
        return Err(error.advise("name fewer or smaller files; --limit leaves out only whole ones"));
    }
    Ok(())
}
