//! One worker process, and the frames on its socket. Everything here blocks.

use std::{
    io::{self, BufReader, ErrorKind, Read, Write},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command},
    sync::Arc,
    time::{Duration, Instant},
};

use berth_core::{
    bad_input,
    device::Device,
    error::{Error, Kind, Result},
    memory::{Ledger, Scratch},
    units::Limit,
};
use bytes::{Buf, Bytes, BytesMut};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    frames,
    isolated::ISOLATED_WORKER,
    launch::{Launch, Program},
    log::relay,
    package::RIGHT_IMAGE,
};

/// A worker's children may hold its socket open, so its exit does not always end a read.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Below this, one write costs less than a write for each part.
const JOINED_UP_TO: usize = 256 << 10;
const THREAD_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"];

/// Why a worker cannot go on.
pub enum Lost {
    Died(String),
    Late,
}

impl Lost {
    pub fn as_error(&self, timeout: &Limit<Duration>) -> Error {
        match self {
            Self::Died(how) => {
                Error::new(Kind::Handler(500), format!("the Python worker ended with {how}"))
            }
            Self::Late => Error::new(
                Kind::Deadline,
                format!("the Python worker gave no answer within {timeout}"),
            ),
        }
    }
}

/// Dropping it kills the worker and its children.
pub struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
    /// The kernel kills them too when this closes, which it does however the server ends.
    _lifeline: UnixStream,
    ledger: Arc<Ledger>,
    allowance: u64,
    excess: Scratch,
    measured_at: Instant,
}

impl Process {
    /// Also returns what the worker says about its handler, once that is loaded.
    pub fn start(launch: &Launch) -> Result<(Self, Value)> {
        let mut process = Self::spawn(launch).map_err(|error| {
            Error::internal(format!("cannot start Python: {error}")).advise(RIGHT_IMAGE)
        })?;
        let deadline = Instant::now() + launch.load_timeout.value;
        let loaded = process
            .send(&launch.setup, &[], deadline)
            .and_then(|()| process.receive::<Value>(deadline));
        let (facts, _) = loaded.map_err(|lost| match lost {
            Lost::Died(how) if matches!(launch.program, Program::Berth(_)) => {
                bad_input!("its process ended while it was loading, with {how}")
                    .advise("the log has what it printed")
            }
            Lost::Died(how) => bad_input!("Python ended while it was loading, with {how}")
                .advise("it must be Python 3.10 or newer; the log has what it printed"),
            Lost::Late => Error::new(
                Kind::Deadline,
                format!("loading took longer than {}", launch.load_timeout),
            ),
        })?;
        match facts["error"].as_str() {
            Some(cause) if facts["lacks_package"] == true => Err(Error::bad_input(cause).advise(
                format!("add the package to the model's requirements.txt; or {RIGHT_IMAGE}"),
            )),
            Some(cause) => Err(Error::bad_input(cause)),
            None => Ok((process, facts)),
        }
    }

    fn spawn(launch: &Launch) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let (_lifeline, their_lifeline) = UnixStream::pair()?;
        let (log, printed) = io::pipe()?;
        socket.set_read_timeout(Some(LOOK_EVERY))?;
        socket.set_write_timeout(Some(LOOK_EVERY))?;
        let mut command = match &launch.program {
            Program::Python(interpreter) => interpreter.command("_worker", "main", &launch.folder),
            Program::Hooks(interpreter) => {
                interpreter.command("_hooks.worker", "main", &launch.folder)
            }
            Program::Berth(scratch) => {
                let mut command = Command::new("/proc/self/exe");
                command.arg0("berth").arg(ISOLATED_WORKER).env("TMPDIR", scratch.path());
                command
            }
        };
        command
            .stdin(OwnedFd::from(theirs))
            .stdout(OwnedFd::from(their_lifeline))
            .stderr(printed)
            .process_group(0);
        for name in THREAD_VARIABLES.into_iter().filter(|name| std::env::var_os(name).is_none()) {
            command.env(name, launch.slot.threads.to_string());
        }
        let child =
            command.env("CUDA_VISIBLE_DEVICES", visible_gpu(launch.slot.device())).spawn()?;
        launch.slot.confine(child.id());
        // When memory runs out, the kernel should end a worker, and not the server.
        _ = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");
        let model = launch.model.clone();
        let worker = child.id();
        let process = Self {
            child,
            socket: BufReader::with_capacity(64 << 10, socket),
            _lifeline,
            ledger: launch.ledger.clone(),
            allowance: launch.allowance,
            excess: launch.ledger.scratch(),
            measured_at: Instant::now(),
        };
        std::thread::Builder::new()
            .name("worker-log".into())
            .spawn(move || relay(log, &model, worker))?;
        Ok(process)
    }

    /// For a thread that writes while this reads.
    pub fn second_socket(&self) -> io::Result<UnixStream> {
        self.socket.get_ref().try_clone()
    }

    /// How it ended, if it has. It is left unreaped, so that its group's id stays its own.
    pub fn ending(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options).ok()??;
        Some(match (status.exit_status(), status.terminating_signal()) {
            (_, Some(9)) => "signal 9, which often means that memory ran out".to_owned(),
            (_, Some(signal)) => format!("signal {signal}"),
            (code, None) => format!("exit status {}", code.unwrap_or_default()),
        })
    }

    pub fn measure(&mut self) {
        if self.measured_at.elapsed() < LOOK_EVERY {
            return;
        }
        self.measured_at = Instant::now();
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()));
        let own = status.unwrap_or_default().lines().find_map(|line| {
            line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse::<u64>().ok()
        });
        self.excess.set((own.unwrap_or(0) << 10).saturating_sub(self.allowance) as usize);
    }

    /// Its socket closes a moment before its status is known.
    fn wait_for_ending(&self) -> String {
        for _ in 0..200 {
            if let Some(how) = self.ending() {
                return how;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        "its socket closed".to_owned()
    }

    /// Repeats a read or a write until it has moved `length` bytes.
    fn transfer(
        &mut self,
        length: usize,
        deadline: Instant,
        mut step: impl FnMut(&mut BufReader<UnixStream>, usize) -> io::Result<usize>,
    ) -> Result<(), Lost> {
        let mut done = 0;
        while done < length {
            match step(&mut self.socket, done) {
                Ok(count @ 1..) => done += count,
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    match self.ending() {
                        Some(how) => return Err(Lost::Died(how)),
                        None if Instant::now() >= deadline => return Err(Lost::Late),
                        None => self.measure(),
                    }
                }
                _ => return Err(Lost::Died(self.wait_for_ending())),
            }
        }
        Ok(())
    }

    pub fn send(
        &mut self,
        header: &impl Serialize,
        parts: &[Bytes],
        deadline: Instant,
    ) -> Result<(), Lost> {
        let size: usize = parts.iter().map(Bytes::len).sum();
        let mut start = frames::start(header, parts);
        let (joined, separate) = parts.split_at(if size < JOINED_UP_TO { parts.len() } else { 0 });
        joined.iter().for_each(|part| start.extend_from_slice(part));
        let mut pieces = [&start[..]].into_iter().chain(separate.iter().map(|part| &part[..]));
        pieces.try_for_each(|piece| {
            self.transfer(piece.len(), deadline, |socket, done| {
                socket.get_mut().write(&piece[done..])
            })
        })
    }

    /// A frame's header, and its parts in one piece. Parts that the ledger has no room for are skipped.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        deadline: Instant,
    ) -> Result<(T, Result<Bytes>), Lost> {
        const MAX_HEADER: usize = 256 << 20;
        const SKIPPED_AT_ONCE: usize = 1 << 20;
        let mut lengths = self.read(12, deadline)?;
        let header_length = lengths.get_u32_le() as usize;
        let length = lengths.get_u64_le() as usize;
        if header_length > MAX_HEADER {
            return Err(Lost::Died("a frame that cannot be read".into()));
        }
        let header = serde_json::from_slice(&self.read(header_length, deadline)?)
            .map_err(|error| Lost::Died(format!("a frame that cannot be read: {error}")))?;
        self.measure();
        let mut scratch = self.ledger.scratch();
        if let Err(refusal) = scratch.grow_to(length) {
            for start in (0..length).step_by(SKIPPED_AT_ONCE) {
                self.read(SKIPPED_AT_ONCE.min(length - start), deadline)?;
            }
            return Ok((header, Err(refusal)));
        }
        Ok((header, Ok(self.read(length, deadline)?)))
    }

    fn read(&mut self, length: usize, deadline: Instant) -> Result<Bytes, Lost> {
        let mut bytes = BytesMut::zeroed(length);
        self.transfer(length, deadline, |socket, done| socket.read(&mut bytes[done..]))?;
        Ok(bytes.freeze())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.child);
        _ = kill_process_group(group, Signal::KILL);
        _ = self.child.wait();
        // Where berth is a container's first process, the worker's children become its own.
        while let Ok(Some(_)) = waitid(WaitId::Pgid(Some(group)), WaitIdOptions::EXITED) {}
    }
}

/// A worker sees only its own GPU, as number 0.
fn visible_gpu(device: Device) -> String {
    let Some(index) = device.gpu() else { return String::new() };
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let name = visible.as_ref().and_then(|list| list.split(',').nth(index.into()));
    name.map_or_else(|| index.to_string(), str::to_owned)
}
