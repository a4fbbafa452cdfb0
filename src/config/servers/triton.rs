//! Triton's `tritonserver`, and the variables of SageMaker's image of it.

use super::entry::*;
use crate::values;

pub const SERVER: Server = Server {
    like: Like::Triton,
    name: "triton",
    title: "Triton",
    program: Some("tritonserver"),
    prefix: None,
    defaults: &[("http-port", "8000"), ("grpc-port", "8001"), ("metrics-port", "8002")],
    entries: ENTRIES,
    wraps: None,
};

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    sets("model-repository= model-store=", "source"),
    sets("load-model=", "load-model"),
    sets("http-address=", "host"),
    sets("http-port=", "http-port"),
    sets("grpc-port=", "grpc-port"),
    sets("metrics-port=", "metrics-port"),
    sets("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", "default-model"),
    sets_in("exit-timeout-secs=", "shutdown-timeout", "s"),
    sets_in("http-max-input-size=", "max-request-size", "B"),
    becomes("model-control-mode=", control_mode, "`explicit` is `--enable-management`, and loads only `--load-model`; `poll` is refused"),
    becomes("allow-grpc=", |is_on| port("grpc-port", is_on), "`--grpc-port=off`"),
    becomes("allow-metrics=", |is_on| port("metrics-port", is_on), "`--metrics-port=off`"),
    becomes("log-verbose=", |level| one("log-level", if level == "0" { "info" } else { "debug" }), "`--log-level`"),
    becomes("log-format=", log_format, "`--log-format`"),
    warned("exit-on-error= strict-readiness=", "a model that cannot load at the start ends the process"),
    warned("grpc-address= metrics-address=", "every port is on --host"),
    warned("trace-*=", "set OTEL_EXPORTER_OTLP_ENDPOINT for traces"),
    warned("log-file=", "the log goes to standard error"),
    harmless("id= strict-model-config= disable-auto-complete-config model-load-*= repository-poll-secs= log-info= log-warning= log-error= allow-gpu-metrics= allow-cpu-metrics= metrics-*= reuse-*= http-thread-count= http-header-forward-pattern= grpc-header-forward-pattern= grpc-infer-*= grpc-max-*= grpc-keepalive-*= grpc-http2-*="),
    harmless("backend-*= repoagent-directory= cache-*= response-cache-byte-size= pinned-memory-pool-byte-size= cuda-*= buffer-manager-thread-count= min-supported-compute-capability= enable-peer-access= rate-limit*= host-policy= allow-sagemaker= sagemaker-*= SAGEMAKER_TRITON_*"),
    refused("grpc-use-ssl*= grpc-server-*= grpc-root-cert=", "berth speaks plain gRPC; put a proxy before it"),
    refused("http-restricted-api= grpc-restricted-protocol=", "see --api-key and --enable-management"),
    refused_unless("allow-http=", "true", "the HTTP port is always open; see --api-key"),
    refused("model-config-name=", "name the file config.pbtxt"),
    refused("model-namespacing=", "give each model a name of its own"),
    refused("allow-vertex-ai= vertex-ai-*=", "berth has no routes for Vertex AI"),
];

fn control_mode(mode: &str) -> Translation {
    match mode {
        "none" => Ok(Vec::new()),
        "explicit" => {
            Ok(vec![("enable-management", "true".into()), ("starts-empty", "true".into())])
        }
        _ => Err("use explicit, and POST /v2/repository/models/NAME/load after a change".into()),
    }
}

fn port(setting: &'static str, is_on: &str) -> Translation {
    if values::boolean(is_on)? { Ok(Vec::new()) } else { one(setting, "off") }
}

fn log_format(format: &str) -> Translation {
    if ["default", "ISO8601"].contains(&format) {
        Ok(Vec::new())
    } else {
        one("log-format", format)
    }
}
