//! A file that a request links to, on the web or in S3. It is read into memory, and not kept.

use std::{io::Read, sync::LazyLock, time::Duration};

use berth_core::{
    bad_input,
    error::{Error, Kind, Result, quoted},
    memory::Permit,
    units::{Limit, Size},
};
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::{Store, http::Agents};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How much is read before it is charged.
const STEP: u64 = 256 << 10;

static AGENTS: LazyLock<Agents> =
    LazyLock::new(|| Agents::new(|config| config.timeout_global(Some(TIMEOUT))));

/// As it will be asked for. `None` if a server could take it to lead out of its folder.
pub fn plain_link(link: &str) -> Option<String> {
    if link.starts_with("s3://") {
        return Some(link.to_owned());
    }
    let url = Url::parse(link).ok()?;
    let path = percent_decode_str(url.path()).decode_utf8_lossy();
    let climbs = path.split(['/', '\\', ';']).any(|step| step == "..");
    (!climbs).then(|| url.to_string())
}

impl Store {
    /// It follows no redirect, which could lead anywhere.
    pub fn read_link(&self, link: &str, limit: &Limit<Size>, memory: &Permit) -> Result<Bytes> {
        let failed =
            |cause: &dyn std::fmt::Display| bad_input!("cannot fetch {}: {cause}", quoted(link));
        let mut source: Box<dyn Read> = if link.starts_with("s3://") {
            let file = self.files(link)?.into_iter().find(|file| file.source == link);
            Box::new(self.open(&file.ok_or_else(|| failed(&"there is no such object"))?)?.stream(0))
        } else {
            let url = Url::parse(link).map_err(|error| failed(&error))?;
            let reply = AGENTS.for_url(&url).get(link).call().map_err(|error| failed(&error))?;
            if !reply.status().is_success() {
                return Err(failed(&format_args!("its server answers {}", reply.status())));
            }
            Box::new(reply.into_body().into_reader())
        };
        let mut file = Vec::new();
        while let count @ 1.. =
            source.by_ref().take(STEP).read_to_end(&mut file).map_err(|error| failed(&error))?
        {
            if file.len() as u64 > limit.value.0 {
                let message = format!("{} is over the limit of {limit}", quoted(link));
                return Err(Error::new(Kind::TooLarge, message));
            }
            memory.charge(count)?;
        }
        Ok(file.into())
    }
}
