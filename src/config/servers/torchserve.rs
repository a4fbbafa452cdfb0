//! TorchServe 0.12's `torchserve`.

use super::entry::*;

pub const SERVER: Server = Server {
    like: Like::TorchServe,
    name: "torchserve",
    title: "TorchServe",
    program: Some("torchserve"),
    prefix: None,
    defaults: &[("http-port", "8080"), ("management-port", "8081"), ("metrics-port", "8082")],
    entries: ENTRIES,
    wraps: None,
};

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    becomes("model-store=", store, "MODEL; only what `--models` or the config lists is loaded"),
    sets("models+", "torchserve-models"),
    sets("ts-config=", "torchserve-config"),
    sets("enable-model-api", "enable-management"),
    warned("workflow-store=", "write a .war again as a workflow in berth.toml"),
    harmless("start foreground no-config-snapshots ncs disable-token-auth disable-token log-config= cpp-log-config="),
    refused("plugins-path=", "there is no JVM"),
    refused("stop", "send berth SIGTERM"),
];

fn store(folder: &str) -> Translation {
    Ok(vec![("source", folder.into()), ("torchserve-store", "true".into())])
}
