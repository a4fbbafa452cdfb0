//! Which server a launch line was written for. Nothing that starts without `--like` changes its
//! conventions: they follow only from a sign with which berth would not start.

use std::{fmt, path::Path};

use super::{
    SERVERS,
    apply::flag_in,
    entry::{Effect, Like, Server},
    named,
};

#[derive(Clone)]
pub struct Choice {
    pub server: &'static Server,
    pub because: String,
    /// Otherwise its names are read, and its defaults and reply shapes are not taken.
    pub is_certain: bool,
}

impl fmt::Display for Choice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Server { name, title, .. } = self.server;
        let because = &self.because;
        match self.is_certain {
            true => write!(formatter, "berth runs as with --like {name}, because {because}"),
            false => write!(
                formatter,
                "{title}'s settings are read, because {because}; --like takes a server's defaults too"
            ),
        }
    }
}

/// Set in too many places, or read by berth anyway, to say anything of the server.
const NO_SIGNS: [&str; 12] = [
    "ENV",
    "HF_TOKEN",
    "HOSTNAME",
    "HUGGINGFACE_HUB_CACHE",
    "LORA_ADAPTERS",
    "MAX_BATCH_SIZE",
    "MAX_CONCURRENT_REQUESTS",
    "MAX_TOTAL_TOKENS",
    "OTLP_ENDPOINT",
    "PORT",
    "PROMETHEUS_PORT",
    "SM_VLLM_API_KEY",
];

/// The servers for which this variable would matter.
pub fn owners_of(variable: &str) -> Vec<&'static Server> {
    let reads = |server: &&Server| {
        server.variable(variable).is_some_and(|found| !matches!(found.effect, Effect::Harmless))
    };
    SERVERS.into_iter().filter(reads).filter(|_| !NO_SIGNS.contains(&variable)).collect()
}

/// Takes another server's program out of `arguments`. `is_ours` knows berth's own flags, and
/// `has_model` says that berth would find one by itself.
pub fn choose<'a>(
    arguments: &mut Vec<String>,
    variables: impl Iterator<Item = (&'a str, &'a str)> + Clone,
    is_ours: impl Fn(&str) -> bool,
    has_model: bool,
) -> Option<Choice> {
    let certain = |server, because: String| Some(Choice { server, because, is_certain: true });
    let first = arguments.get(1).filter(|first| !Path::new(first).exists());
    let runs = |server: &&Server| first.is_some_and(|first| server.program == Some(first));
    let of_program = SERVERS.into_iter().find(runs).map(|server| (server, arguments.remove(1)));

    let value_of = |name: &str| variables.clone().find(|(known, _)| *known == name);
    let given = arguments.iter().enumerate().rev().find_map(|(at, argument)| match &argument[..] {
        "--like" => arguments.get(at + 1).map(String::as_str),
        other => other.strip_prefix("--like="),
    });
    if let Some(name) = given.or(value_of("BERTH_LIKE").map(|(_, name)| name.trim())) {
        return certain(named(name)?, "it was asked for".into());
    }
    if let Some((server, program)) = of_program {
        return certain(server, format!("the command is {program}"));
    }

    let flags = arguments.iter().filter_map(|argument| flag_in(argument));
    let signs = Vec::from_iter(flags.map(|(name, _)| name).filter(|name| !is_ours(name)));
    let model_variable =
        ["SM_VLLM_MODEL", "MODEL_ID"].into_iter().find(|name| value_of(name).is_some());
    let (mut fitting, because) = match (signs.first(), model_variable.filter(|_| !has_model)) {
        (Some(sign), _) => (fitting(&signs), format!("of --{}", sign.trim_start_matches('-'))),
        (None, Some(name)) => (owners_of(name), format!("the model is in {name}")),
        (None, None) => {
            let (name, _) = variables.clone().find(|(name, _)| name.starts_with("SM_VLLM_"))?;
            let because = format!("of {name}");
            return Some(Choice { server: named("vllm")?, because, is_certain: false });
        }
    };
    let evidence = |server: &Server| {
        let owns = |name: &str| owners_of(name).iter().any(|owner| owner.like == server.like);
        variables.clone().filter(|(name, _)| owns(name)).count()
    };
    let most = fitting.iter().map(|server| evidence(server)).max()?;
    fitting.retain(|server| evidence(server) == most);
    // These two have the same conventions.
    let are_twins = fitting.iter().all(|server| matches!(server.like, Like::Tgi | Like::Tei));
    Some(Choice { server: fitting[0], because, is_certain: fitting.len() == 1 || are_twins })
}

/// Those that know the most of these flags.
fn fitting(signs: &[&str]) -> Vec<&'static Server> {
    // Only vLLM takes a flag with either hyphens or underscores.
    let spells = |server: &Server, sign: &str| {
        let sign = sign.strip_prefix("no-").filter(|_| server.like == Like::Vllm).unwrap_or(sign);
        server.own(sign).is_some_and(|found| {
            server.like == Like::Vllm || found.spelling.contains('_') == sign.contains('_')
        })
    };
    let known = |server: &Server| {
        let is_known = |sign: &&&str| {
            spells(server, sign) || server.wraps.is_some_and(|inner| spells(inner, sign))
        };
        signs.iter().filter(is_known).count()
    };
    let has_own = |server: &&Server| signs.iter().any(|sign| spells(server, sign));
    let candidates = Vec::from_iter(SERVERS.into_iter().filter(has_own));
    let most = candidates.iter().map(|server| known(server)).max();
    candidates.into_iter().filter(|server| Some(known(server)) == most).collect()
}
