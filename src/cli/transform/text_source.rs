//! Cuts a file of CSV or JSON into pieces, holding little more than one at a time.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use berth_codec::{
    parquet::Ids,
    records::{Layout, Records, Splitter},
};
use berth_config::transform::InputFormat;
use berth_core::{
    bad_input,
    compression::Compression,
    error::{Error, Result},
    text,
    units::{Limit, Size},
};
use berth_store::Input;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

use super::{
    job::Job,
    plan::Unit,
    source::{Cursor, Piece, PieceSize, Source, USUAL_BYTES},
};

pub struct TextSource {
    text: Text,
    layout: Arc<Layout>,
    /// Records that start here or later are another shard's.
    end: u64,
    start: u64,
}

/// A window on the file's text.
struct Text {
    reader: Box<dyn Read>,
    /// Counts the file's own bytes, which may be compressed.
    counter: ProgressBar,
    buffer: Vec<u8>,
    /// How much of the buffer lies before the cursor.
    used: usize,
    cursor: Cursor,
    is_final: bool,
    limit: Limit<Size>,
}

pub fn unwrapped(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::bad_input(other.to_string()))
}

/// What a file holds, and whether that is just its own bytes.
pub fn expanded(file: impl Read + 'static) -> io::Result<(Box<dyn Read>, bool)> {
    let mut file = BufReader::new(file);
    Ok(match Compression::recognise(file.fill_buf()?) {
        Some(_) => (Box::new(MultiGzDecoder::new(file)), false),
        None => {
            let is_plain = !text::is_utf16(file.buffer());
            (Box::new(file), is_plain)
        }
    })
}

impl Text {
    fn unread(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    /// At least doubles what is unread, so that a long record is not gone through too often.
    fn read_more(&mut self) -> Result<()> {
        if self.unread().len() as u64 > self.limit.value.0 {
            let line = self.cursor.lines + 1;
            return Err(bad_input!("the record at line {line} is longer than {}", self.limit));
        }
        self.buffer.drain(..std::mem::take(&mut self.used));
        let wanted = self.buffer.len().max(USUAL_BYTES);
        self.buffer.reserve(wanted);
        let read = self.reader.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
        self.is_final = read.map_err(unwrapped)? < wanted;
        Ok(())
    }

    /// Calls `step` with each position until that returns false, or the text ends. It returns
    /// `None` if the splitter has run out.
    fn advance(
        &mut self,
        layout: &Layout,
        mut step: impl FnMut(&mut Splitter<'_>, u64) -> Result<Option<bool>>,
    ) -> Result<()> {
        loop {
            let Cursor { position, lines } = self.cursor;
            let mut splitter = Splitter::new(layout, lines, self.unread(), self.is_final);
            let mut goes_on = Some(true);
            while goes_on == Some(true) {
                let position = position + splitter.position().0 as u64;
                goes_on = step(&mut splitter, position)?;
            }
            let (bytes, lines) = splitter.position();
            self.used += bytes;
            self.cursor = Cursor { position: position + bytes as u64, lines };
            if goes_on.is_some() || self.is_final {
                return Ok(());
            }
            self.read_more()?;
        }
    }
}

impl TextSource {
    /// At `cursor`, or else at its unit's first record.
    pub fn open(
        job: &Job,
        unit: &Unit,
        input: &Arc<Input>,
        cursor: Option<Cursor>,
    ) -> Result<Self> {
        let counter = ProgressBar::hidden();
        let (mut reader, is_plain) =
            expanded(counter.wrap_read(input.stream(0))).map_err(unwrapped)?;
        if !is_plain {
            reader = Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(reader));
        }
        let mut text = Text {
            reader,
            counter,
            buffer: Vec::new(),
            used: 0,
            cursor: Cursor::default(),
            is_final: false,
            limit: job.app.settings.max_request_size.clone(),
        };
        text.read_more()?;
        // The first line shows the columns, however long it is.
        while !text.is_final && memchr::memchr2(b'\n', b'\r', &text.buffer).is_none() {
            text.read_more()?;
        }
        let expected = job.expected(unit.format);
        let layout = match unit.format {
            InputFormat::Json => Layout::of_json(&text.buffer, text.is_final, expected)?,
            _ => Layout::of_csv(&text.buffer, text.is_final, expected)?,
        };

        job.check_order(&layout.input_names)?;

        if let Some(cursor) = cursor.filter(|_| is_plain) {
            text.counter.set_position(cursor.position);
            text.reader = Box::new(text.counter.wrap_read(input.stream(cursor.position)));
            text = Text { buffer: Vec::new(), cursor, is_final: false, ..text };
        }
        // A line's end may lie within quotes, so only reading from the start finds a record's.
        let part = unit.part.clone().unwrap_or(0..u64::MAX);
        let first = cursor.map_or(part.start, |cursor| cursor.position);
        text.advance(&layout, |splitter, position| {
            Ok(if position < first { splitter.skip_one().then_some(true) } else { Some(false) })
        })?;
        // The text may be longer than the file.
        let end = if part.end > input.size { u64::MAX } else { part.end };
        Ok(Self { text, layout: layout.into(), start: part.start, end })
    }
}

impl Source for TextSource {
    fn read(&mut self, size: PieceSize) -> Result<Option<Piece>> {
        let mut all = Vec::new();
        let mut inputs = 0;
        let mut first = None;
        self.text.advance(&self.layout, |splitter, position| {
            let bytes = (position - *first.get_or_insert(position)) as usize;
            if position >= self.end || (!all.is_empty() && size.is_reached(inputs, bytes)) {
                return Ok(Some(false));
            }
            let Some(record) = splitter.read_one().transpose()? else { return Ok(None) };
            inputs += usize::from(record.as_ref().is_some_and(|one| !one.is_header()));
            all.extend(record);
            Ok(Some(true))
        })?;
        let records = Records::new(all, self.layout.clone());
        Ok((!records.all.is_empty()).then_some(Piece { records, end: self.text.cursor }))
    }

    fn bytes_read(&self) -> u64 {
        let position = self.text.cursor.position as f64;
        let share = position / (position + self.text.unread().len() as f64).max(1.0);
        ((self.text.counter.position() as f64 * share) as u64).saturating_sub(self.start)
    }

    fn ids(&self) -> Ids {
        Ids::Spooled(self.layout.id_names.clone())
    }
}
