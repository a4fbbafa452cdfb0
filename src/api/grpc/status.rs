//! Errors as gRPC has them.

use std::sync::Arc;

use berth_core::error::{Error, Kind, shortened};
use tonic::{Code, Status};

/// A status travels in a header, and clients refuse long ones.
const MAX_MESSAGE: usize = 600;

/// The error stays inside it, for the log.
pub fn status_of(error: Error) -> Status {
    let code = match error.kind {
        Kind::BadInput | Kind::StrayHeader | Kind::NotAcceptable | Kind::UnsupportedMedia => {
            Code::InvalidArgument
        }
        Kind::Unauthenticated => Code::Unauthenticated,
        Kind::Forbidden => Code::PermissionDenied,
        Kind::NotFound => Code::NotFound,
        Kind::WrongMethod => Code::Unimplemented,
        Kind::Conflict => Code::AlreadyExists,
        Kind::TooLarge | Kind::TooMuch | Kind::OutOfMemory => Code::ResourceExhausted,
        Kind::Unavailable | Kind::Full => Code::Unavailable,
        Kind::Deadline => Code::DeadlineExceeded,
        Kind::Handler(..500) | Kind::Unimplemented => Code::InvalidArgument,
        Kind::Handler(507) => Code::ResourceExhausted,
        Kind::Internal | Kind::Unfit | Kind::Handler(_) => Code::Internal,
    };
    let mut status = Status::new(code, shortened(&error.to_string(), MAX_MESSAGE));
    status.set_source(Arc::new(error));
    status
}
