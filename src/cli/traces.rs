//! Sends spans to the collector that the standard `OTEL_*` variables name.

use std::time::Duration;

use berth_config::Variables;
use berth_core::{bad_input, error::Result};
use berth_store::Agents;
use opentelemetry::global;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A collector that is down must not hold up an exit.
const TIME_TO_FLUSH: Duration = Duration::from_secs(2);

/// Dropping it sends the last spans.
pub struct Traces(SdkTracerProvider);

impl Drop for Traces {
    fn drop(&mut self) {
        _ = self.0.shutdown_with_timeout(TIME_TO_FLUSH);
    }
}

/// `None` unless they are asked for. It needs a runtime, for gRPC.
pub fn exporter(variables: &Variables) -> Result<Option<SpanExporter>> {
    let either = |end: &str| {
        let names =
            [format!("OTEL_EXPORTER_OTLP_TRACES_{end}"), format!("OTEL_EXPORTER_OTLP_{end}")];
        names.iter().map(|name| variables.text(name)).find(|value| !value.is_empty())
    };
    match variables.text("OTEL_TRACES_EXPORTER") {
        _ if variables.text("OTEL_SDK_DISABLED").eq_ignore_ascii_case("true") => return Ok(None),
        "" if either("ENDPOINT").is_none() => return Ok(None),
        "none" => return Ok(None),
        "" | "otlp" => {}
        other => {
            tracing::warn!(
                "no traces are sent, since OTEL_TRACES_EXPORTER is {other}, and berth has only otlp"
            );
            return Ok(None);
        }
    }
    let protocol = either("PROTOCOL").unwrap_or("http/protobuf");
    if !["grpc", "http/protobuf"].contains(&protocol) {
        tracing::warn!("traces are sent as http/protobuf, since berth has no {protocol}");
    }
    if either("COMPRESSION").is_some_and(|kind| kind != "none") {
        tracing::warn!("traces are sent without compression");
    }
    let has_tls = either("ENDPOINT").is_some_and(|url| url.starts_with("https://"));
    let exporter = match protocol {
        "grpc" if has_tls => {
            return Err(bad_input!("berth sends traces over gRPC only without TLS")
                .advise("set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and that endpoint"));
        }
        "grpc" => SpanExporter::builder().with_tonic().build(),
        _ => {
            let agents = Agents::new(|config| config.timeout_global(Some(TIMEOUT)));
            SpanExporter::builder().with_http().with_http_client(Sender(agents)).build()
        }
    };
    exporter.map(Some).map_err(|error| bad_input!("the OTEL_ variables cannot be used: {error}"))
}

pub fn start(exporter: SpanExporter, variables: &Variables) -> Traces {
    let is_named = !variables.text("OTEL_SERVICE_NAME").is_empty()
        || variables.text("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=");
    let resource =
        if is_named { Resource::builder() } else { Resource::builder().with_service_name("berth") };
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter)
        .build();
    global::set_text_map_propagator(TraceContextPropagator::new());
    global::set_tracer_provider(provider.clone());
    berth_runtime::trace::switch_on();
    tracing::info!("traces are sent");
    Traces(provider)
}

struct Sender(Agents);

impl std::fmt::Debug for Sender {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Sender")
    }
}

/// It blocks the exporter's own thread.
#[async_trait::async_trait]
impl HttpClient for Sender {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let agent = self.0.for_url(&request.uri().to_string().parse()?);
        let (head, mut body) = agent.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}
