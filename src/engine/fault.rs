//! Why a model failed to load or to run, in one line and without a traceback.

use std::fmt;

use berth_core::error::{Error, Kind, shortened};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// The input is known to be at fault.
    BadInput(String),
    /// The model raised an error, for which either it or the input is to blame.
    Rejected(String),
    /// It was rejected for the datatype of an input.
    WrongDatatype(String),
    /// The model cannot work here, whatever its input.
    Unfit(String),
    /// A TorchScript file calls the operator of this name.
    LacksOperator(String),
    OutOfMemory,
    /// The ledger has no room for the pass, for now or for good.
    OverBudget(Kind, String),
    /// The process that runs the model has ended, or cannot be started.
    NoWorker(String),
    /// Another shard has failed, and its own fault says why.
    ShardLost,
    /// The device can run nothing more in this process.
    DeviceLost(String),
}

impl Fault {
    pub(super) fn from_libtorch(report: &str) -> Self {
        if let Some((_, rest)) = report.split_once("Unknown builtin op: ") {
            return Self::LacksOperator(rest.split(['.', '\n']).next().unwrap_or(rest).to_owned());
        }
        // The interpreter turns every exception into text, with the cause after its tracebacks.
        let cause = match report.rfind("<--- HERE") {
            Some(marker) => after_traceback(&report[marker..]),
            None => report.split("\nException raised from").next().unwrap_or(report),
        };
        let first_line = cause.lines().map(str::trim).find(|line| !line.is_empty());
        let cause = first_line.unwrap_or("libtorch gave no reason");
        let signs = ["can't allocate memory", "out of memory", "std::bad_alloc", "ALLOC_FAILED"];
        if signs.iter().any(|sign| cause.contains(sign)) {
            return Self::OutOfMemory;
        }
        let cause = cause.strip_prefix("builtins.").unwrap_or(cause);
        Self::rejection(shortened(cause.strip_prefix("RuntimeError: ").unwrap_or(cause), 600))
    }

    /// From PyTorch's own words for an error that a model raised.
    pub fn rejection(cause: String) -> Self {
        let lacks_device = [
            "from the 'CUDA' backend",
            "not linked with support for",
            "NVIDIA driver",
            "Cannot initialize CUDA",
            "not compiled with CUDA",
            "No CUDA GPUs",
        ];
        if cause.contains("same dtype") || cause.contains("should be the same") {
            Self::WrongDatatype(cause)
        } else if lacks_device.iter().any(|sign| cause.contains(sign)) {
            Self::Unfit(cause)
        } else {
            Self::Rejected(cause)
        }
    }

    /// Whether other rows, or other datatypes, might have been answered.
    pub fn is_rejection(&self) -> bool {
        matches!(self, Self::Rejected(_) | Self::WrongDatatype(_))
    }

    /// Whether a smaller pass might fit.
    pub fn is_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory | Self::OverBudget(..))
    }

    /// For a load that ended in it.
    pub fn kind(&self) -> Kind {
        match self {
            Self::OutOfMemory => Kind::OutOfMemory,
            Self::OverBudget(kind, _) => *kind,
            Self::NoWorker(_) => Kind::Unavailable,
            Self::Unfit(_) | Self::LacksOperator(_) => Kind::Unfit,
            Self::DeviceLost(_) | Self::ShardLost => Kind::Internal,
            Self::BadInput(_) | Self::Rejected(_) | Self::WrongDatatype(_) => Kind::BadInput,
        }
    }
}

/// Source lines follow the last marker; then comes `SomeError: cause`, at the margin.
fn after_traceback(tail: &str) -> &str {
    let names_an_exception = |line: &&str| {
        let in_name = |character: char| character.is_alphanumeric() || "._".contains(character);
        line.split_once(": ").is_some_and(|(name, _)| name.chars().all(in_name))
    };
    let mut lines = tail.lines().skip(1);
    lines.clone().find(names_an_exception).or_else(|| lines.by_ref().last()).unwrap_or(tail)
}

impl From<tch::TchError> for Fault {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(report) => Self::from_libtorch(&report),
            other => Self::Rejected(other.to_string()),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShardLost => formatter.write_str("another shard has failed"),
            Self::BadInput(cause)
            | Self::Rejected(cause)
            | Self::WrongDatatype(cause)
            | Self::Unfit(cause)
            | Self::OverBudget(_, cause)
            | Self::NoWorker(cause) => formatter.write_str(cause),
            Self::LacksOperator(name) => {
                write!(formatter, "it calls the operator {name}, which libtorch itself lacks")
            }
            Self::OutOfMemory => formatter.write_str("out of memory"),
            Self::DeviceLost(cause) => write!(formatter, "the GPU has failed: {cause}"),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::new(fault.kind(), fault.to_string())
    }
}
