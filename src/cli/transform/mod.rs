//! `berth transform`: a batch transform job without a server.

mod pieces;

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    path::Path,
    sync::Arc,
    time::Instant,
};

use flate2::bufread::MultiGzDecoder;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use pieces::Pieces;

use crate::{
    api::{Offline, Tally},
    codec::{Format, compression::Compression},
    config::{Settings, TransformSettings},
    error::{Failure, listed},
    health::Health,
    metrics::Metrics,
    registry::{self, blocking},
    store::{Listed, Store},
};

struct Transform<'a> {
    settings: &'a Settings,
    job: TransformSettings,
    server: Offline,
    store: Store,
    progress: ProgressBar,
}

pub async fn run(settings: Arc<Settings>) -> Result<(), Failure> {
    let job = TransformSettings::read(&settings.layers)?;
    let store = Store::new(settings.cache_dir.clone(), settings.cache_size);
    let (lister, input) = (store.fork(), job.input.clone());
    let mut files = blocking(move || lister.files(&input)).await?;
    // The output may be in the input's folder.
    files.retain(|file| file.source == job.input || !file.name.ends_with(".out"));
    if files.is_empty() {
        return Err(Failure::new(format!("there are no files in {}", job.input)));
    }
    let formats = files.iter().map(|file| format_of(file, &job)).collect::<Result<Vec<_>, _>>()?;

    let (metrics, health) = (Metrics::new(), Arc::new(Health::default()));
    let registry = registry::load_all(&settings, &metrics, &health).await?;
    if !registry.has_default() {
        return Err(Failure::new(format!(
            "there are several models: {}",
            listed(registry.names())
        ))
        .line("choose one with --default-model"));
    }
    let server = Offline::new(settings.clone(), registry, metrics, health)?;
    let style = ProgressStyle::with_template(
        "{wide_bar} {binary_bytes} of {binary_total_bytes}, {eta} left",
    );
    let progress = ProgressBar::new(files.iter().map(|file| file.size).sum());
    let progress = progress.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let transform = Transform { settings: &settings, job, server, store, progress };

    let (started, mut tally, mut skipped) = (Instant::now(), Tally::default(), 0);
    for (file, format) in files.iter().zip(formats) {
        let done = transform.file(file, format).await.inspect_err(|_| transform.progress.abandon());
        match done.map_err(|failure| failure.under(format!("cannot transform {}", file.source)))? {
            Some(own) => tally += own,
            None => skipped += 1,
        }
    }
    transform.progress.finish_and_clear();
    let (Tally { answered, marked }, seconds) = (tally, started.elapsed().as_secs_f64());
    // A closed pipe is the reader's choice.
    _ = writeln!(
        std::io::stdout(),
        "files: {} written, {skipped} already finished\nrecords: {answered} answered, {marked} marked\n\
         time: {seconds:.1} s, {:.0} records a second",
        files.len() - skipped,
        (answered + marked) as f64 / seconds,
    );
    Ok(())
}

fn format_of(file: &Listed, job: &TransformSettings) -> Result<Format, Failure> {
    let name = file.name.to_lowercase();
    let extension =
        name.strip_suffix(".gz").unwrap_or(&name).rsplit('.').next().unwrap_or_default();
    let format = job.input_format.or(Format::from_extension(extension));
    format.filter(|&format| format != Format::Npy).ok_or_else(|| {
        Failure::new(format!("{} does not end in .csv, .tsv, .json or .jsonl", file.source))
            .line("set --input-format to csv or jsonl")
    })
}

impl Transform<'_> {
    /// `None` if its output is there already.
    async fn file(&self, file: &Listed, format: Format) -> Result<Option<Tally>, Failure> {
        let destination = format!("{}/{}.out", self.job.output.trim_end_matches('/'), file.name);
        let (mut store, source) = (self.store.fork(), file.source.clone());
        let open = move || {
            let Some(output) = store.begin_output(&destination)? else { return Ok(None) };
            Ok(Some((store.fetch(&source, None)?, output, store)))
        };
        let Some((path, mut output, store)) = blocking(open).await? else {
            self.progress.inc(file.size);
            return Ok(None);
        };

        let reader = self.open(&path).map_err(|error| Failure::io(&path, error))?;
        let mut pieces =
            Pieces::new(reader, self.server.piece_size(), &self.settings.max_request_size);
        let (reply_format, width) = (self.job.output_format.unwrap_or(format), Arc::default());
        let answers =
            stream::iter(std::iter::from_fn(|| pieces.read().transpose())).map(async |piece| {
                let piece = piece.map_err(Failure::new)?;
                let answer = self
                    .server
                    .answer(piece.text, piece.offset, [format, reply_format], &width)
                    .await;
                answer.map_err(Failure::from)
            });
        let (mut answers, mut tally) =
            (answers.buffered(self.settings.threads + 1), Tally::default());
        while let Some(answer) = answers.next().await {
            let (lines, own) = answer?;
            output.write(&lines)?;
            tally += own;
        }
        blocking(move || store.finish_output(output)).await?;
        Ok(Some(tally))
    }

    fn open(&self, path: &Path) -> std::io::Result<Box<dyn Read>> {
        let mut reader = BufReader::new(self.progress.wrap_read(File::open(path)?));
        Ok(match Compression::recognise(reader.fill_buf()?) {
            Some(_) => Box::new(MultiGzDecoder::new(reader)),
            None => Box::new(reader),
        })
    }
}
