//! A repository on the Hugging Face Hub becomes a cache entry, with only the files that serving
//! reads.

mod client;
mod download;
mod gguf;
mod home;
mod listing;

use std::path::{Path, PathBuf};

use berth_core::{bad_input, bail, error::Result};
use client::{Client, Failure, header};
use listing::SEGMENT;
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;

use crate::cache::{Cache, Entry};

/// It is given a folder that has only a `config.json`.
pub type Check = fn(&Path) -> Result<()>;

/// A copy in Hugging Face's own cache has no entry.
type Fetched = (PathBuf, Option<Entry>);

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Clone, Copy)]
enum Wanted<'a> {
    Checkpoint(Option<Check>),
    /// In this quantisation.
    Gguf(&'a str),
}

impl<'a> Wanted<'a> {
    fn quantisation(self) -> Option<&'a str> {
        if let Self::Gguf(name) = self { Some(name) } else { None }
    }
}

pub fn is_repository_name(name: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let is_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain);
    name.splitn(2, '/').all(is_part)
}

/// Whether it is a repository's name, with or without the quantisation of a GGUF file.
pub fn is_model_name(name: &str) -> bool {
    is_repository_name(split_quantisation(name).map_or(name, |(repository, _)| repository))
}

fn split_quantisation(name: &str) -> Option<(&str, &str)> {
    name.split_once(':').filter(|(_, end)| gguf::is_quantisation(end))
}

/// `location` is `org/name`, with any revision after `@`, or after `:` as KServe has it. The
/// quantisation of a GGUF file comes after `:` too.
pub fn fetch(location: &str, check: Option<Check>, cache: &Cache) -> Result<Fetched> {
    let (named, revision) = location.split_once('@').unwrap_or((location, "main"));
    let Some((repository, wanted)) = split_quantisation(named) else {
        return fetch_revision(location, Wanted::Checkpoint(check), cache);
    };
    let file = fetch_revision(&format!("{repository}@{revision}"), Wanted::Gguf(wanted), cache)
        .and_then(|(folder, entry)| {
            let missing = || bad_input!("the cached copy of {repository} has no file in {wanted}");
            Ok((gguf::file_in(&folder, wanted).ok_or_else(missing)?, entry))
        });
    // A branch may have such a name too.
    file.or_else(|error| {
        fetch_revision(location, Wanted::Checkpoint(check), cache).map_err(|_| error)
    })
}

fn fetch_revision(location: &str, wanted: Wanted<'_>, cache: &Cache) -> Result<Fetched> {
    let (repository, revision) = location.split_once(['@', ':']).unwrap_or((location, "main"));
    let repository = repository.trim_end_matches('/');
    if !is_repository_name(repository) {
        bail!("a Hub source is hf://org/name, or hf://org/name@revision");
    }
    let client = Client::new(repository, cache.cancel.clone());
    let ending = wanted.quantisation().map_or(String::new(), |name| format!(" {name}"));
    let identity = |revision: &str| format!("{} {repository} {revision}{ending}", client.endpoint);
    let ours =
        |commit: &str| cache.find(&identity(commit)).map(|entry| (entry.files(), Some(entry)));
    let last_seen = || ours(&cache.recall(&identity(revision))?);
    let theirs = || Some((home::snapshot(repository, revision)?, None));
    // Only a commit is its own identity, and it never moves.
    if let Some(fetched) = ours(revision) {
        return Ok(fetched);
    }
    if home::is_offline() {
        let missing = || {
            bad_input!("HF_HUB_OFFLINE is set, and {repository} is not in HF_HOME or berth's cache")
        };
        return theirs().or_else(last_seen).ok_or_else(missing);
    }

    let escaped = utf8_percent_encode(revision, SEGMENT);
    let url = client.url(&format!("api/models/{repository}/revision/{escaped}"))?;
    let mut first = Some(client.ask::<Revision>(&url));
    if let Some(Err(failure)) = &first
        && !matches!(failure, Failure::Refused(reply) if header(reply, "x-error-code") == Some("RevisionNotFound"))
        && let Some(fetched) = last_seen().or_else(theirs)
    {
        tracing::warn!("{}; the cached copy is served", client.explain("the listing", failure));
        return Ok(fetched);
    }
    let (Revision { sha }, _) =
        client.persist("the listing", |_| first.take().unwrap_or_else(|| client.ask(&url)))?;
    let fetched = ours(&sha)
        .map_or_else(|| fetch_commit(&client, &sha, wanted, &identity(&sha), cache), Ok)?;
    cache.remember(&identity(revision), &sha);
    Ok(fetched)
}

fn fetch_commit(
    client: &Client,
    commit: &str,
    wanted: Wanted<'_>,
    identity: &str,
    cache: &Cache,
) -> Result<Fetched> {
    let mut files = listing::files_to_serve(client, commit, wanted.quantisation())?;
    let is_whole = |folder: &PathBuf| {
        let size = |name| folder.join(name).metadata().ok().map(|about| about.len());
        files.iter().all(|file| size(&file.path) == Some(file.size))
    };
    if let Some(folder) = home::snapshot(&client.repository, commit).filter(is_whole) {
        return Ok((folder, None));
    }
    let entry = cache.get_or_fill(identity, |staging| {
        staging.reserve(files.iter().map(|file| file.size).fold(0, u64::saturating_add))?;
        if let Wanted::Checkpoint(Some(check)) = wanted
            && let Some(config) = listing::take_plain_config(&mut files)
        {
            download::all(client, commit, &[config], &staging.files())?;
            check(&staging.files())?;
        }
        download::all(client, commit, &files, &staging.files())
    })?;
    Ok((entry.files(), Some(entry)))
}
