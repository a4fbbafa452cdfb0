//! What each of a table's columns is for.

use berth_core::{
    bad_input, bail,
    error::{Error, Result, quoted},
    records::RecordSettings,
};

use crate::{
    names::{Names, bare, folded},
    tasks::PAIRS,
};

/// What a model takes from a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cells {
    Numbers,
    Text,
    /// Two only if a header or a setting says so, since the second may follow a stray comma.
    TextOrPair,
    Pair,
    /// A script reads its own.
    Any,
}

/// Which columns are copied to the answers, and which the model gets.
#[derive(Clone)]
pub struct Choice {
    pub ids: Vec<usize>,
    pub inputs: Vec<usize>,
    /// As the settings spell them, where they do.
    pub id_names: Vec<String>,
}

impl Cells {
    pub fn are_text(self) -> bool {
        !matches!(self, Self::Numbers | Self::Any)
    }

    pub fn may_be_pair(self) -> bool {
        matches!(self, Self::TextOrPair | Self::Pair)
    }
}

/// A number from 1, or a range such as `2-33`.
pub fn as_range(choice: &str) -> Option<(usize, usize)> {
    let (first, last) = choice.split_once('-').unwrap_or((choice, choice));
    first.parse().ok().zip(last.parse().ok())
}

impl Choice {
    /// `names` is empty for a table that has none.
    pub fn new(settings: &RecordSettings, names: &[String], width: usize) -> Result<Self> {
        let known = Names::new(names);
        let ids = choose(&settings.id_columns, &known, width, "--id-columns")?;
        let inputs = match &settings.input_columns {
            Some(chosen) => choose(chosen, &known, width, "--input-columns")?,
            None => Vec::from_iter((0..width).filter(|column| !ids.contains(column))),
        };
        let name_of = |&column: &usize| match names.get(column).map(|name| bare(name)) {
            None | Some("") => format!("column_{}", column + 1),
            Some(own) => {
                let chosen = settings.id_columns.iter().find(|name| folded(name) == folded(own));
                chosen.map_or(own, String::as_str).to_owned()
            }
        };
        Ok(Self { id_names: ids.iter().map(name_of).collect(), ids, inputs })
    }

    /// For a table whose names and width are not known.
    pub fn count_ids(settings: &RecordSettings) -> Result<usize> {
        let widest = usize::from(u16::MAX);
        Ok(choose(&settings.id_columns, &Names::new(&[]), widest, "--id-columns")?.len())
    }

    /// Empty if the columns have no `names`.
    pub fn input_names(&self, names: &[String]) -> Vec<String> {
        self.inputs
            .iter()
            .filter_map(|&column| names.get(column).map(|name| folded(name)))
            .collect()
    }

    /// Whether a model that `takes` such cells can have the inputs. Puts a pair's second text last.
    pub fn check(&mut self, names: &[String], takes: Cells, are_chosen: bool) -> Result<()> {
        let inputs = &mut self.inputs;
        let is_second = |column: &usize| {
            let name = names.get(*column).map(|name| folded(name)).unwrap_or_default();
            takes.may_be_pair() && PAIRS.iter().any(|pair| pair[1] == name)
        };
        if !are_chosen {
            inputs.sort_by_key(is_second);
            let is_index = |name: &String| name.is_empty() || name == "Unnamed: 0";
            if inputs.first() == Some(&0) && names.first().is_some_and(is_index) {
                let error = bad_input!("column 1 has no name, like the index that pandas writes");
                return Err(error.advise("set --id-columns 1, or choose with --input-columns"));
            }
        }
        let is_pair = takes == Cells::Pair
            || (takes.may_be_pair() && are_chosen)
            || inputs.iter().any(is_second);
        if inputs.is_empty() || (takes.are_text() && inputs.len() > 1 + usize::from(is_pair)) {
            let count = inputs.len();
            bail!("the rows have {count} input cells; choose the model's with --input-columns");
        }
        Ok(())
    }
}

fn choose(chosen: &[String], names: &Names<'_>, width: usize, setting: &str) -> Result<Vec<usize>> {
    let mut all = Vec::new();
    for choice in chosen {
        match as_range(choice).filter(|_| !names.has(choice)) {
            Some((first @ 1.., last)) if first <= last && last <= width => {
                all.extend(first - 1..last)
            }
            None if !names.is_empty() => {
                let unusable = |error: Error| error.under(format!("{setting} cannot be followed"));
                all.push(names.position(choice).map_err(unusable)?)
            }
            None => {
                let error = bad_input!("{setting} names {}, and no header has it", quoted(choice));
                return Err(error.advise("name the columns with --csv-header, or number them"));
            }
            Some(_) => {
                let choice = quoted(choice);
                return Err(bad_input!(
                    "{setting} names {choice}, which is not among the {width} columns"
                ));
            }
        }
    }
    Ok(all)
}
