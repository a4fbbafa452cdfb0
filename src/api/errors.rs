//! Each error's status, and its body in each dialect.

use actix_web::{
    HttpResponse, ResponseError,
    http::{StatusCode, header},
};
use serde_json::{Value, json};

use crate::error::{Error, Kind};

impl ResponseError for Error {
    fn status_code(&self) -> StatusCode {
        match self.kind {
            Kind::Handler(status) => {
                StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
            }
            Kind::BadInput | Kind::StrayHeader | Kind::Unimplemented => StatusCode::BAD_REQUEST,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Kind::NotAcceptable => StatusCode::NOT_ACCEPTABLE,
            Kind::Conflict => StatusCode::CONFLICT,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::UnsupportedMedia => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Kind::Unavailable | Kind::Full => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Deadline => StatusCode::GATEWAY_TIMEOUT,
            Kind::OutOfMemory => StatusCode::INSUFFICIENT_STORAGE,
            Kind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    SageMaker,
    V1,
    V2,
    Grpc,
    OpenAi,
    /// For a path that no dialect owns.
    Other,
}

impl Protocol {
    pub fn of_path(path: &str) -> Self {
        match path.split('/').nth(1).unwrap_or_default() {
            "invocations"
            | "execution-parameters"
            | "ping"
            | "adapters"
            | "models"
            | "predictions" => Self::SageMaker,
            "v2" => Self::V2,
            "" => Self::V1,
            "v1" if path.starts_with("/v1/models/") => Self::V1,
            "v1" | "openai" => Self::OpenAi,
            _ => Self::Other,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::SageMaker => "sagemaker",
            Self::V1 => "v1",
            Self::V2 => "v2",
            Self::Grpc => "grpc",
            Self::OpenAi => "openai",
            Self::Other => "other",
        }
    }

    /// Clients of LMI and TGI look for `error`, so a model that `generates` has that too.
    pub fn body(self, error: &Error, generates: bool) -> Value {
        let (status, message) = (error.status_code(), &error.message);
        let name = status.canonical_reason().unwrap_or_default();
        match self {
            Self::V1 | Self::V2 | Self::Grpc => json!({"error": message}),
            Self::OpenAi => {
                let kind =
                    if status.is_client_error() { "invalid_request_error" } else { "server_error" };
                let code = name.to_lowercase().replace(' ', "_");
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
            Self::SageMaker | Self::Other => {
                let kind = format!("{}Exception", name.replace(' ', ""));
                let mut body = json!({"code": status.as_u16(), "type": kind, "message": message});
                if generates {
                    body["error"] = message[..].into();
                    body["error_type"] = match error.kind {
                        Kind::Unavailable | Kind::Full => "overloaded",
                        _ if status.is_client_error() => "validation",
                        _ => "generation",
                    }
                    .into();
                }
                body
            }
        }
    }

    pub fn response(self, error: &Error, generates: bool) -> HttpResponse {
        let mut response = HttpResponse::build(error.status_code());
        match error.kind {
            Kind::Unavailable | Kind::Full => response.insert_header((header::RETRY_AFTER, "1")),
            Kind::Unauthenticated => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            _ => &mut response,
        };
        response.json(self.body(error, generates))
    }
}
