//! An interpreter with berth's Python package, and with a model's own packages.

use std::{
    io::{Cursor, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use berth_core::{
    bad_input,
    error::{Error, Result},
};
use berth_store::Store;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

/// The path and the text of each file.
pub type Package = &'static [(&'static str, &'static str)];

pub const RIGHT_IMAGE: &str = "use the berth-python image, which `make image-python` builds, or name an interpreter with --python";

/// An interpreter that can import berth's package.
#[derive(Clone)]
pub struct Interpreter {
    program: PathBuf,
    /// What goes before its own packages.
    paths: Vec<PathBuf>,
}

fn zipped(package: Package) -> zip::result::ZipResult<Vec<u8>> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored);
    for (path, source) in package {
        archive.start_file(path, options)?;
        archive.write_all(source.as_bytes())?;
    }
    Ok(archive.finish()?.into_inner())
}

impl Interpreter {
    /// `name` is a path, or a program on PATH.
    pub fn find(name: &str, package: Package, store: &mut Store) -> Result<Self> {
        let on_path = std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
        let program = if name.contains('/') {
            Some(PathBuf::from(name)).filter(|path| path.is_file())
        } else {
            let mut paths = std::env::split_paths(&on_path).map(|folder| folder.join(name));
            paths.find(|path| path.is_file())
        };
        // A link is not followed, since where it stands is what makes a virtual environment.
        let program = program.and_then(|path| std::path::absolute(path).ok());
        let program = program.ok_or_else(|| {
            bad_input!("it needs Python, and there is no {name}").advise(RIGHT_IMAGE)
        })?;
        let package = zipped(package).map_err(|error| Error::internal(error.to_string()))?;
        let folder = absolute(&store.keep("berth.zip", &package)?);
        Ok(Self { program, paths: vec![folder.join("berth.zip")] })
    }

    /// Runs one function of the package, in `folder`. Bytecode is never written, since a model's
    /// folder is not ours.
    pub(super) fn command(&self, module: &str, function: &str, folder: &Path) -> Command {
        let inherited = std::env::var_os("PYTHONPATH").unwrap_or_default();
        let inherited =
            std::env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
        let paths = self.paths.iter().cloned().chain(inherited);
        // `-c` puts the folder first, where a model's own files could hide the standard library's.
        let code = format!(
            "import sys; sys.path[:] = filter(None, sys.path); from berth.{module} import {function}; {function}()"
        );
        let mut command = Command::new(&self.program);
        command.args(["-u", "-c", &code]).current_dir(folder);
        for secret in ["BERTH_API_KEY", "VLLM_API_KEY", "SM_VLLM_API_KEY"] {
            command.env_remove(secret);
        }
        command
            .env("PYTHONPATH", std::env::join_paths(paths).unwrap_or_default())
            .env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    /// Installs them into the cache, unless they are there for this interpreter. This blocks.
    pub fn add_requirements(
        &mut self,
        file: &Path,
        folder: &Path,
        store: &mut Store,
    ) -> Result<()> {
        let file = absolute(file);
        let folder = absolute(folder);
        let run = |function: &str, arguments: &[&Path]| {
            let mut command = self.command("_requirements", function, &folder);
            command.args(arguments).process_group(0);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            let output = command.spawn().and_then(|mut child| {
                // pip is killed when this closes.
                let _lifeline = child.stdin.take();
                child.wait_with_output()
            });
            let output = output.map_err(|error| Error::io(&self.program, error))?;
            if output.status.success() {
                return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
            }
            let stderr = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<_> =
                stderr.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
            let error = Error::bad_file(&file, "it cannot be installed");
            Err(lines[lines.len().saturating_sub(6)..].iter().fold(error, Error::advise))
        };
        let described = run("describe", &[&file])?;
        let (identity, left_out) = described.split_once('\n').unwrap_or_default();
        left_out.lines().for_each(|line| tracing::warn!("in {}, {line}", file.display()));
        let installed = store.made(&format!("requirements {identity}"), |target| {
            tracing::info!("installing {}", file.display());
            run("install", &[&file, &absolute(target)]).map(drop)
        })?;
        self.paths.push(absolute(&installed));
        Ok(())
    }
}

/// A worker runs in its model's folder.
pub fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}
