//! `berth transform`: a batch transform job without a server.

mod pieces;

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    path::Path,
    sync::Arc,
    time::Instant,
};

use berth_codec::{image, records::Records};
use berth_config::{Settings, TransformSettings};
use berth_core::{
    bad_input, bail,
    compression::Compression,
    error::{Error, Result, listed},
    format::Format,
};
use berth_serve::{
    RequestContext,
    dispatch::{RecordLayout, Tally, Target},
    registry::{Model, Service, blocking},
};
use berth_store::{Listed, Output, Store};
use flate2::bufread::MultiGzDecoder;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use pieces::{Piece, Pieces};

/// With this many bad records and no good one, the fault is in the settings, and an output would
/// make the corrected run skip the file.
const HOPELESS: usize = 10;
const PROGRESS_BAR: &str = "{wide_bar} {binary_bytes} of {binary_total_bytes}, {eta} left";

struct Transform<'a> {
    settings: &'a Settings,
    job: TransformSettings,
    /// The pieces are its parts, so that they wait for one another's memory.
    context: Arc<RequestContext>,
    model: Arc<Model>,
    store: Store,
    progress: ProgressBar,
}

pub async fn run(settings: Arc<Settings>) -> Result<()> {
    let job = TransformSettings::read(&settings.layers)?;
    let store = Store::new(settings.cache_dir.clone(), settings.cache_size);
    let lister = store.fork();
    let input = job.input.clone();
    let mut files = blocking(move || lister.files(&input)).await?;
    // The output may be in the input's folder.
    files.retain(|file| file.source == job.input || !file.name.ends_with(".out"));
    if files.is_empty() {
        bail!("there are no files in {}", job.input);
    }
    let layouts = files.iter().map(|file| layout_of(file, &job)).collect::<Result<Vec<_>, _>>()?;

    let app = berth_serve::start(settings.clone(), super::handlers::FILES).await?;
    let registry = &app.registry;
    if !registry.has_default() {
        return Err(bad_input!("there are several models: {}", listed(registry.names()))
            .advise("choose one with --default-model"));
    }
    let model = registry.default_model()?;
    let style = ProgressStyle::with_template(PROGRESS_BAR);
    let progress = ProgressBar::new(files.iter().map(|file| file.size).sum());
    let progress = progress.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let context = RequestContext::new(&app, "other", String::new());
    let transform = Transform { settings: &settings, job, context, model, store, progress };

    let started = Instant::now();
    let mut tally = Tally::default();
    let mut skipped = 0;
    for (file, layout) in files.iter().zip(layouts) {
        let done = transform.file(file, layout).await.inspect_err(|_| transform.progress.abandon());
        match done.map_err(|error| error.under(format!("cannot transform {}", file.source)))? {
            Some(file_tally) => tally += file_tally,
            None => skipped += 1,
        }
    }
    transform.progress.finish_and_clear();
    let Tally { answered, marked } = tally;
    let seconds = started.elapsed().as_secs_f64();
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

/// `None` for an image.
fn layout_of(file: &Listed, job: &TransformSettings) -> Result<Option<RecordLayout>> {
    let name = file.name.to_lowercase();
    let extension =
        name.strip_suffix(".gz").unwrap_or(&name).rsplit('.').next().unwrap_or_default();
    if image::has_image_extension(extension) {
        return Ok(None);
    }
    let format = job.input_format.or(Format::from_extension(extension));
    let Some(format) = format.filter(|&format| format != Format::Npy) else {
        let endings = ".csv, .tsv, .json, .jsonl or an image's extension";
        let error = bad_input!("{} does not end in {endings}", file.source);
        return Err(error.advise("set --input-format to csv, tsv or jsonl"));
    };
    let mut layout = RecordLayout::new(format, false);
    layout.has_tabs = job.has_tabs.unwrap_or(extension == "tsv");
    Ok(Some(layout))
}

impl Transform<'_> {
    /// `None` if its output is there already.
    async fn file(&self, file: &Listed, layout: Option<RecordLayout>) -> Result<Option<Tally>> {
        let destination = format!("{}/{}.out", self.job.output.trim_end_matches('/'), file.name);
        let mut store = self.store.fork();
        let source = file.source.clone();
        let open = move || {
            let Some(output) = store.begin_output(&destination)? else { return Ok(None) };
            Ok(Some((store.fetch(&source, None)?, output, store)))
        };
        let Some((path, mut output, store)) = blocking(open).await? else {
            self.progress.inc(file.size);
            return Ok(None);
        };

        // Counts what has been read, which runs ahead of what has been answered.
        let read = ProgressBar::hidden().with_position(self.progress.position());
        let reader = open_file(&path, &read).map_err(|error| Error::io(&path, error))?;
        let tally = match layout {
            Some(layout) => {
                self.answer_records(reader, &read, Arc::new(layout), &mut output).await?
            }
            None => self.answer_image(reader, &mut output).await?,
        };
        self.progress.set_position(read.position());
        blocking(move || store.finish_output(output)).await?;
        Ok(Some(tally))
    }

    /// `records` follow `offset` lines of their file.
    async fn answer(
        &self,
        records: Records,
        offset: usize,
        format: Format,
    ) -> Result<(Vec<u8>, Tally)> {
        let id = format!("the piece from line {}", offset + 1);
        let memory = self.context.memory.part();
        let context = RequestContext::with_memory(&self.context.app, "other", id, memory);
        let target = Arc::new(Target::new(context, self.model.clone()));
        target.within_deadline(target.answer_records(records, format)).await
    }

    async fn answer_image(&self, reader: Box<dyn Read>, output: &mut Output) -> Result<Tally> {
        let limit = &self.settings.max_request_size;
        let mut file = Vec::new();
        let read = reader.take(limit.value.0 + 1).read_to_end(&mut file);
        read.map_err(|error| Error::bad_input(error.to_string()))?;
        if file.len() as u64 > limit.value.0 {
            bail!("it is larger than the limit of {limit}");
        }
        if !self.model.service().takes_images() {
            bail!("this is an image, and the model takes none");
        }
        let format = self.job.output_format.unwrap_or(Format::JsonLines);
        let (line, tally) = self.answer(Records::from_image(file.into()), 0, format).await?;
        output.write(&line).map(|()| tally)
    }

    async fn answer_records(
        &self,
        reader: Box<dyn Read>,
        read: &ProgressBar,
        layout: Arc<RecordLayout>,
        output: &mut Output,
    ) -> Result<Tally> {
        let mut pieces =
            Pieces::new(reader, piece_size(&self.model), &self.settings.max_request_size);
        let reply_format = self.job.output_format.unwrap_or(layout.format);
        let pieces = std::iter::from_fn(|| Some((pieces.read().transpose()?, read.position())));
        let answers = stream::iter(pieces).map(async |(piece, position)| {
            let Piece { text, offset } = piece.map_err(Error::bad_input)?;
            // The first piece shows the columns, so it is split at once, before any other is begun.
            let size = if offset == 0 { 0 } else { text.len() };
            let layout = layout.clone();
            let model = self.model.clone();
            let records =
                self.context.offload(size, move || layout.split(&text, offset, &model)).await?;
            Ok::<_, Error>((self.answer(records, offset, reply_format).await?, position))
        });
        let mut answers = answers.buffered(self.settings.threads + 1);
        let mut tally = Tally::default();
        while let Some(answer) = answers.next().await {
            let ((lines, piece_tally), position) = answer?;
            tally += piece_tally;
            if tally.answered == 0 && tally.marked >= HOPELESS {
                let cause = format!("its first {} records are all bad", tally.marked);
                let advice =
                    "the warning above gives the first cause; check the format and the columns";
                return Err(Error::bad_input(cause).advise(advice));
            }
            output.write(&lines)?;
            self.progress.set_position(position);
        }
        Ok(tally)
    }
}

fn open_file(path: &Path, read: &ProgressBar) -> std::io::Result<Box<dyn Read>> {
    let mut reader = BufReader::new(read.wrap_read(File::open(path)?));
    Ok(match Compression::recognise(reader.fill_buf()?) {
        Some(_) => Box::new(MultiGzDecoder::new(reader)),
        None => Box::new(reader),
    })
}

/// About how many bytes of records a model is given at once.
fn piece_size(model: &Model) -> usize {
    match model.service() {
        Service::Generate => 8 << 10,
        _ if model.takes_tensors() => 1 << 20,
        _ => 32 << 10,
    }
}
