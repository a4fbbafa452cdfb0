//! Unpacks tar and zip files. Only folders and plain files are ever made, so nothing that is
//! written can land outside the folder.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Component, Path, PathBuf},
};

use berth_core::{
    bail,
    compression::Compression,
    error::{Error, Result},
    path::confined,
    units::Size,
};
use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use crate::cache::Staging;

const EXTENSIONS: [&str; 5] = [".tar.gz", ".tgz", ".tar", ".zip", ".mar"];

const MAX_ENTRIES: usize = 100_000;
/// Weights barely compress, so an archive that grows past both of these is a bomb.
const MAX_GROWTH: u64 = 100;
const SIZE_ALWAYS_ALLOWED: u64 = 1 << 30;
/// What an entry takes on disk, however small it is.
const BLOCK: u64 = 4096;

/// The name without its extension, if it is an archive's.
pub fn archive_stem(name: &str) -> Option<&str> {
    let extension =
        EXTENSIONS.into_iter().find(|extension| name.to_ascii_lowercase().ends_with(extension))?;
    Some(&name[..name.len() - extension.len()])
}

/// The names that an archive with this stem may have.
pub fn archive_names(stem: &str) -> impl Iterator<Item = String> {
    EXTENSIONS.into_iter().map(move |extension| format!("{stem}{extension}"))
}

/// `name` is what messages call the archive.
pub fn unpack(file: &Path, name: &str, staging: &mut Staging) -> Result<()> {
    unpack_any(file, staging).map_err(|error| error.under(format!("cannot unpack {name}")))
}

fn unpack_any(file: &Path, staging: &mut Staging) -> Result<()> {
    let plain = |error: io::Error| Error::bad_input(error.to_string());
    let mut reader = BufReader::new(File::open(file).map_err(plain)?);
    let packed = reader.get_ref().metadata().map_err(plain)?.len();
    let allowed = packed.saturating_mul(MAX_GROWTH).max(SIZE_ALWAYS_ALLOWED);
    let root = staging.files();
    let mut target = Target { staging, root, allowed, written: 0, entries: 0, links: Vec::new() };
    match reader.fill_buf().map_err(plain)? {
        [b'P', b'K', 3 | 5, 4 | 6, ..] => unpack_zip(reader, &mut target)?,
        start if Compression::recognise(start).is_some() => {
            unpack_tar(MultiGzDecoder::new(reader), &mut target)?
        }
        _ => unpack_tar(reader, &mut target)?,
    }
    target.make_links()
}

fn damaged(error: impl Display) -> Error {
    // tar quotes the bytes of a bad header.
    let text = error.to_string();
    let printable = text.chars().take_while(|character| !character.is_control());
    Error::bad_input(printable.take(120).collect::<String>())
        .advise("it is damaged, cut short or not an archive; pack and upload it again")
}

fn bad_link(name: &Path, cause: &str) -> Error {
    Error::bad_file(name, cause).advise("pack it again with tar --dereference")
}

fn unpack_tar(reader: impl Read, target: &mut Target<'_>) -> Result<()> {
    // tar reads an extended header into memory, whatever length it claims.
    let mut archive = tar::Archive::new(reader.take(target.allowed + MAX_ENTRIES as u64 * BLOCK));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let name = entry.path().map_err(damaged)?.into_owned();
        let link = entry.link_name().map_err(damaged)?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                target.file(&name, entry.size(), &mut entry)?
            }
            EntryType::Directory => target.folder(&name)?,
            EntryType::Symlink => target.link(&name, &name.with_file_name("").join(link))?,
            EntryType::Link => target.link(&name, &link)?,
            EntryType::XGlobalHeader => {}
            _ => return Err(Error::bad_file(&name, "it is not a file, a folder or a link")),
        }
    }
    // gzip's checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(damaged)
}

fn unpack_zip(reader: BufReader<File>, target: &mut Target<'_>) -> Result<()> {
    let mut archive = zip::ZipArchive::new(reader).map_err(damaged)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(damaged)?;
        // Some Windows archivers write backslashes.
        let text = entry.name().map_err(damaged)?.replace('\\', "/");
        let name = Path::new(&text);
        if text.ends_with('/') {
            target.folder(name)?;
        } else if entry.is_symlink() {
            let link = io::read_to_string(entry.take(BLOCK)).map_err(damaged)?;
            target.link(name, &name.with_file_name("").join(link))?;
        } else {
            target.file(name, entry.size(), &mut entry)?;
        }
    }
    Ok(())
}

struct Target<'a> {
    staging: &'a mut Staging,
    root: PathBuf,
    allowed: u64,
    written: u64,
    entries: usize,
    links: Vec<Link>,
}

struct Link {
    /// As the archive has it.
    name: PathBuf,
    place: PathBuf,
    points_to: PathBuf,
}

impl Target<'_> {
    /// Checks an entry against every limit, and makes the folder that it goes in.
    fn place(&mut self, name: &Path, size: u64) -> Result<PathBuf> {
        let inside = confined(name)
            .ok_or_else(|| Error::bad_file(name, "it would be written outside the folder"))?;
        self.entries += 1;
        self.written = self.written.saturating_add(size);
        if self.entries > MAX_ENTRIES {
            bail!("it has more than {MAX_ENTRIES} entries");
        }
        if self.written > self.allowed {
            let limit = Size(self.allowed);
            let cause = format!("it grows past {limit}, over {MAX_GROWTH} times its size");
            let advice = "if it is sound, unpack it and serve the folder";
            return Err(Error::bad_input(cause).advise(advice));
        }
        self.staging.reserve(size.max(BLOCK))?;
        let path = self.root.join(inside);
        fs::create_dir_all(path.parent().unwrap_or(&self.root))
            .map_err(|error| Error::io(name, error))?;
        Ok(path)
    }

    fn folder(&mut self, name: &Path) -> Result<()> {
        fs::create_dir_all(self.place(name, 0)?).map_err(|error| Error::io(name, error))
    }

    fn file(&mut self, name: &Path, size: u64, contents: &mut impl Read) -> Result<()> {
        let file = File::create(self.place(name, size)?).map_err(|error| Error::io(name, error))?;
        let mut contents =
            BufReader::with_capacity(size.clamp(1, 1 << 20) as usize, contents.take(size + 1));
        let shown = name.display();
        match io::copy(&mut contents, &mut &file) {
            Ok(copied) if copied == size => Ok(()),
            Ok(_) => Err(damaged(format!("{shown} is not the size that its header gives"))),
            Err(error) if error.raw_os_error().is_some() => Err(Error::io(name, error)),
            Err(error) => Err(damaged(format!("{shown}: {error}"))),
        }
    }

    /// `points_to` starts from the archive's root.
    fn link(&mut self, name: &Path, points_to: &Path) -> Result<()> {
        let mut resolved = PathBuf::new();
        for step in points_to.components() {
            match step {
                Component::Normal(step) => resolved.push(step),
                Component::CurDir => {}
                Component::ParentDir if resolved.pop() => {}
                _ => return Err(bad_link(name, "it links outside the archive")),
            }
        }
        let place = self.place(name, 0)?;
        self.links.push(Link { name: name.to_owned(), place, points_to: self.root.join(resolved) });
        Ok(())
    }

    /// Links become hard links, last, so that no write goes through one. A link to a later link
    /// needs another round.
    fn make_links(mut self) -> Result<()> {
        for _ in 0..8 {
            self.links.retain(|link| fs::hard_link(&link.points_to, &link.place).is_err());
        }
        match self.links.first() {
            Some(link) => Err(bad_link(&link.name, "it links to no file in the archive")),
            None => Ok(()),
        }
    }
}
