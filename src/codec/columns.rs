//! The columns of a CSV file of records: what parts them, how many there are, and what each is for.

use std::{cmp::Reverse, collections::HashMap};

use berth_core::{
    bail,
    error::{Result, quoted},
    format::RecordSettings,
};

use crate::{CsvHeader, csv, numbers::is_number, tasks::PAIRS};

/// What the Hugging Face container calls a text model's column.
const TEXT_HEADER: &str = "inputs";
/// How many lines decide the delimiter and the width.
const SAMPLE: usize = 256;

/// What a model takes from a line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cells {
    Numbers,
    Text,
    /// Two only if a header or a setting says so, since the second may follow a stray comma.
    TextOrPair,
    Pair,
}

/// What is known of a file before it is read.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    pub header: CsvHeader<'a>,
    pub settings: &'a RecordSettings,
    pub takes: Cells,
    pub has_tabs: bool,
}

#[derive(Clone)]
pub struct Columns {
    pub delimiter: u8,
    pub width: usize,
    pub names: Option<Vec<String>>,
    pub ids: Vec<usize>,
    pub inputs: Vec<usize>,
    pub is_text: bool,
}

impl Columns {
    /// From a file's first lines. A cell may hold any other delimiter, so the one that wins is
    /// the one under which most lines make sense.
    pub fn find<'a>(lines: impl Iterator<Item = &'a str>, expected: Expected<'_>) -> Result<Self> {
        let lines: Vec<&str> = lines.take(SAMPLE).collect();
        let delimiters: &[u8] = match expected.takes {
            _ if expected.has_tabs => b"\t",
            Cells::Numbers => b",;\t|",
            // Prose is full of semicolons.
            _ if expected.header.names.is_some() => b",\t",
            _ => b",",
        };
        let readings = delimiters.iter().map(|&delimiter| Self::with(delimiter, &lines, expected));
        // The first wins a tie, even if it is an error.
        let best = readings.min_by_key(|reading| {
            Reverse(reading.as_ref().map_or((0, 0), |columns| columns.fit(&lines)))
        });
        best.unwrap_or_else(|| Self::with(b',', &lines, expected))
    }

    /// How many lines have numbers for inputs, and how many have the right width.
    fn fit(&self, lines: &[&str]) -> (usize, usize) {
        let rows = lines.iter().map(|line| csv::cells(line, self.delimiter).collect::<Vec<_>>());
        let rows: Vec<_> = rows.filter(|cells| cells.len() == self.width).collect();
        let has_numbers = |cells: &&Vec<&str>| {
            !self.is_text
                && self.inputs.iter().all(|&column| is_number(&cells[column].replacen(',', ".", 1)))
        };
        // With no delimiter in it, every line has the same width.
        (rows.iter().filter(has_numbers).count(), rows.len() * usize::from(self.width > 1))
    }

    fn with(delimiter: u8, lines: &[&str], expected: Expected<'_>) -> Result<Self> {
        let Expected { settings, takes, .. } = expected;
        let is_text = takes != Cells::Numbers;
        let takes_pairs = matches!(takes, Cells::TextOrPair | Cells::Pair);
        let names = read_names(lines.first().unwrap_or(&""), delimiter, expected)?;
        let width = match &names {
            Some(names) => names.len(),
            // Text may hold unquoted commas, so its lines cannot show their width.
            None if is_text && settings.input_columns.is_none() => {
                let ids =
                    choose(&settings.id_columns, None, usize::from(u16::MAX), "--id-columns")?;
                ids.len() + 1 + usize::from(takes == Cells::Pair)
            }
            None => usual_width(lines, delimiter),
        };
        let ids = choose(&settings.id_columns, names.as_deref(), width, "--id-columns")?;
        let names_second = |name: &str| PAIRS.iter().any(|pair| name.eq_ignore_ascii_case(pair[1]));
        let is_second = |&column: &usize| {
            takes_pairs && names.as_ref().is_some_and(|names| names_second(&names[column]))
        };
        let inputs = match &settings.input_columns {
            Some(chosen) => choose(chosen, names.as_deref(), width, "--input-columns")?,
            None => {
                let mut others = Vec::from_iter((0..width).filter(|column| !ids.contains(column)));
                others.sort_by_key(is_second);
                others
            }
        };
        let is_pair = takes == Cells::Pair
            || (takes_pairs && settings.input_columns.is_some())
            || inputs.iter().any(is_second);
        if inputs.is_empty() || (is_text && inputs.len() > 1 + usize::from(is_pair)) {
            let count = inputs.len();
            bail!("the lines have {count} input cells; choose the model's with --input-columns");
        }
        Ok(Self { delimiter, width, names, ids, inputs, is_text })
    }

    pub fn is_header(&self, line: &str) -> bool {
        self.names.as_ref().is_some_and(|names| csv::cells(line, self.delimiter).eq(names))
    }

    /// A line with the names of the inputs, if the columns have names.
    pub fn input_header(&self) -> Option<String> {
        let names = self.names.as_ref()?;
        let inputs = Vec::from_iter(self.inputs.iter().map(|&column| names[column].as_str()));
        Some(inputs.join(&char::from(self.delimiter).to_string()) + "\n")
    }

    pub fn name_of(&self, column: usize) -> String {
        self.names.as_ref().map_or(format!("column_{}", column + 1), |names| names[column].clone())
    }
}

/// The declared header. For text, a first line such as `inputs` declares itself.
fn read_names(
    first: &str,
    delimiter: u8,
    Expected { header, takes, .. }: Expected<'_>,
) -> Result<Option<Vec<String>>> {
    let cells: Vec<String> = csv::cells(first, delimiter).map(str::to_owned).collect();
    let Some(names) = header.names else {
        let lower: Vec<String> = cells.iter().map(|cell| cell.to_lowercase()).collect();
        let is_pair = matches!(takes, Cells::TextOrPair | Cells::Pair)
            && PAIRS.iter().any(|&[a, b]| lower == [a, b] || lower == [b, a]);
        let is_text = takes != Cells::Numbers && lower == [TEXT_HEADER];
        return Ok((header.is_present || is_pair || is_text).then_some(cells));
    };
    let is_named = |cell: &&String| names.iter().any(|name| name.eq_ignore_ascii_case(cell));
    let is_mostly_named = 2 * cells.iter().filter(is_named).count() > cells.len();
    if cells != names && (header.is_present || is_mostly_named) {
        bail!("line 1: this is not the header that --csv-header declares, {}", names.join(","));
    }
    Ok(Some(names.to_vec()))
}

/// The commonest, so that a bad first line does not condemn the others.
fn usual_width(lines: &[&str], delimiter: u8) -> usize {
    let mut counts = HashMap::new();
    for (index, line) in lines.iter().enumerate() {
        counts.entry(csv::raw_cells(line, delimiter).count()).or_insert((0, Reverse(index))).0 += 1;
    }
    counts.into_iter().max_by_key(|&(_, rank)| rank).map_or(1, |(width, _)| width)
}

/// Each choice is a name in the header, a number from 1, or a range such as `2-33`.
fn choose(
    chosen: &[String],
    names: Option<&[String]>,
    width: usize,
    setting: &str,
) -> Result<Vec<usize>> {
    let mut all = Vec::new();
    for choice in chosen {
        let by_name = names.and_then(|names| names.iter().position(|name| name == choice));
        let (first, last) = choice.split_once('-').unwrap_or((choice, choice));
        let by_number = first.parse::<usize>().ok().zip(last.parse().ok());
        match by_name.map(|index| (index + 1, index + 1)).or(by_number) {
            Some((first @ 1.., last)) if first <= last && last <= width => {
                all.extend(first - 1..last)
            }
            _ => {
                let choice = quoted(choice);
                bail!(
                    "{setting} names {choice}, which is not among the {width} columns; a name needs --csv-header"
                );
            }
        }
    }
    Ok(all)
}
