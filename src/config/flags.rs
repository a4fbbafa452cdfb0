//! The command line.

use std::io::Write;

use clap::{Arg, ArgAction, ArgMatches};
use clap_complete::Shell;

use crate::{
    Layers, Origin, Variables, reference,
    replay::{BENCH_FLAGS, COMPARE_FLAGS},
    servers::{self, Choice, SERVERS, STOCK_FLAGS},
    table::{self, Flag, SETTINGS, Setting},
    transform::FLAGS as TRANSFORM_FLAGS,
    values,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Serve,
    Check,
    Transform,
    Compare,
    Bench,
}

const CHECK_FLAGS: [Flag; 1] = [("all-settings", "", "Show the settings that were not set too")];

/// Each with its own flags, what it does, and its examples.
#[rustfmt::skip]
const COMMANDS: [(Command, &str, &[Flag], &str, &str); 5] = [
    (Command::Serve, "serve", &[], "Serve a model (the default command)",
     "berth serve hf://sentence-transformers/all-MiniLM-L6-v2\nberth serve s3://bucket/model.tar.gz --host 0.0.0.0\nberth serve ./llama --adapter support=./finetuned --quantize int8"),
    (Command::Check, "check", &CHECK_FLAGS, "Load and probe a model, then print what was found",
     "berth check ./my-model"),
    (Command::Transform, "transform", &TRANSFORM_FLAGS, "Answer files of records, without a server",
     "berth transform ./my-model --input s3://bucket/rows --output ./answers"),
    (Command::Compare, "compare", &COMPARE_FLAGS, "Replay requests, and report how the answers differ",
     "berth compare ./my-model --requests s3://bucket/capture --report report.html\nberth compare ./my-model --requests requests.jsonl --against quantize=int8"),
    (Command::Bench, "bench", &BENCH_FLAGS, "Raise the load in steps, and report throughput against latency",
     "berth bench ./my-model --p99 200ms"),
];

pub struct CommandLine {
    pub command: Command,
    pub layers: Layers,
    /// The other server that it was written for.
    pub choice: Option<Choice>,
}

/// Prints the help, or a usage error, and exits if that is what the arguments come to.
pub fn parse_arguments(
    arguments: impl Iterator<Item = String>,
    variables: &Variables,
) -> CommandLine {
    let mut arguments = Vec::from_iter(arguments);
    // This is how SageMaker starts a container.
    let is_bare = arguments[1..] == ["serve"];
    let has_model = variables.lead_to_a_model() || names_a_model(&arguments);
    let choice = servers::choose(&mut arguments, variables.all(), is_ours, has_model);
    // Without a flag of that server's, those that share a name with one are berth's own.
    let speaks = |choice: &&Choice| {
        let is_foreign = |argument: &String| servers::is_foreign(argument, is_ours);
        choice.is_certain || arguments.iter().any(is_foreign)
    };
    let server = choice.as_ref().filter(speaks).map(|choice| choice.server);
    let foreign = server.map(|server| servers::take_flags(server, &mut arguments));
    let (command, mut layers) = parse_own(arguments);
    layers.add_weaker(foreign.unwrap_or_default());
    if let Some(Choice { server, is_certain: true, .. }) = &choice {
        let is_on_sagemaker = is_bare || variables.are_sagemakers();
        let is_taken = |name: &str| !(is_on_sagemaker && name.ends_with("-port"));
        let defaults = server.defaults.iter().filter(|(name, _)| is_taken(name));
        defaults.for_each(|(name, value)| layers.set_default(name, value));
        layers.set_default("like", server.name);
    }
    CommandLine { command, layers, choice }
}

fn is_ours(flag: &str) -> bool {
    let flag = &*flag.replace('_', "-");
    table::find(flag).is_some()
        || STOCK_FLAGS.contains(&flag)
        || COMMANDS.iter().flat_map(|command| command.2).any(|(name, ..)| *name == flag)
        || ["enable-grpc", "help", "version", "-h", "-V"].contains(&flag)
}

fn names_a_model(arguments: &[String]) -> bool {
    let matches = command_line().try_get_matches_from(as_own(arguments.to_vec()));
    let is_given = |matches: &ArgMatches, name| matches.try_contains_id(name).unwrap_or(false);
    matches.is_ok_and(|matches| {
        let own = matches.subcommand();
        own.is_some_and(|(_, own)| is_given(own, "MODEL") || is_given(own, "model-dir"))
    })
}

/// With hyphens in every flag, and a command.
fn as_own(arguments: Vec<String>) -> Vec<String> {
    let mut arguments = Vec::from_iter(arguments.into_iter().map(with_hyphens));
    let berth = command_line();
    let is_command = |first: &String| {
        berth.find_subcommand(first).is_some()
            || ["help", "-h", "--help", "-V", "--version"].contains(&first.as_str())
    };
    if !arguments.get(1).is_some_and(is_command) {
        arguments.insert(arguments.len().min(1), "serve".into());
    }
    arguments
}

fn parse_own(arguments: Vec<String>) -> (Command, Layers) {
    let mut berth = command_line();
    match berth.clone().get_matches_from(as_own(arguments)).subcommand() {
        Some(("completions", matches)) => {
            let shell = *matches.get_one::<Shell>("SHELL").unwrap_or(&Shell::Bash);
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut berth, "berth", &mut script);
            print_and_exit(&script)
        }
        Some(("flags", matches)) => {
            let server = servers::named(text_of(matches, "SERVER"));
            print_and_exit(server.map_or_else(reference::markdown, servers::markdown).as_bytes())
        }
        other => {
            let Some((name, matches)) = other else { return (Command::Serve, Layers::new()) };
            let (command, _, flags, ..) =
                *COMMANDS.iter().find(|command| command.1 == name).unwrap_or(&COMMANDS[0]);
            let mut layers = collect(matches);
            for (name, ..) in flags {
                for value in matches.get_many::<String>(name).into_iter().flatten() {
                    layers.add(name, value, &Origin::Flag(name));
                }
            }
            (command, layers)
        }
    }
}

fn text_of<'a>(matches: &'a ArgMatches, name: &str) -> &'a str {
    matches.get_one::<String>(name).map_or("", String::as_str)
}

fn print_and_exit(text: &[u8]) -> ! {
    std::process::exit(std::io::stdout().write_all(text).is_err().into())
}

fn command_line() -> clap::Command {
    let firsts = COMMANDS.iter().filter_map(|command| command.4.lines().next());
    let examples = examples(firsts) + "`berth help serve` lists the settings.";
    let shell = Arg::new("SHELL").required(true).value_parser(clap::value_parser!(Shell));
    let server = Arg::new("SERVER").value_parser(SERVERS.map(|server| server.name));
    let server = server.help("Print what berth does with this server's flags");
    clap::Command::new("berth")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help(examples)
        .subcommands(COMMANDS.map(subcommand))
        .subcommand(
            clap::Command::new("completions").about("Print a shell's completions").arg(shell),
        )
        .subcommand(
            clap::Command::new("flags").about("Print every setting, as Markdown").arg(server),
        )
}

fn with_hyphens(argument: String) -> String {
    if !argument.starts_with("--") {
        return argument;
    }
    let (name, value) = argument.split_at(argument.find('=').unwrap_or(argument.len()));
    name.replace('_', "-") + value
}

fn examples<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    format!("Examples:\n{}\n", String::from_iter(lines.map(|line| format!("  {line}\n"))))
}

fn own_flag(command: Command, &(name, placeholder, help): &Flag) -> Arg {
    let flag = Arg::new(name).long(name).help(help);
    match (name, placeholder) {
        (_, "") => flag.action(ArgAction::Set).num_args(0).default_missing_value("true"),
        ("input", _) => flag.value_name(placeholder).required(true),
        ("output", _) => flag.value_name(placeholder).required_unless_present("sample-rows"),
        ("requests", _) => flag.value_name(placeholder).required(command == Command::Compare),
        _ if help.contains("repeatable") => flag.value_name(placeholder).action(ArgAction::Append),
        _ => flag.value_name(placeholder),
    }
}

fn subcommand(
    (command, name, flags, about, lines): (Command, &'static str, &[Flag], &'static str, &str),
) -> clap::Command {
    let model = Arg::new("MODEL").action(ArgAction::Append).help(
        "A folder, a model file, a .tar.gz or .zip, s3://bucket/key-or-prefix or hf://org/name; or several \
         [default: /opt/ml/model, else /mnt/models]",
    );
    clap::Command::new(name)
        .about(about)
        .after_help(
            examples(lines.lines())
                + "Each setting is also a variable: --max-queue is BERTH_MAX_QUEUE.",
        )
        .args_override_self(true)
        .arg(model)
        .args(flags.iter().map(|flag| own_flag(command, flag)))
        .next_help_heading((!flags.is_empty()).then_some("The server's options"))
        .args(SETTINGS.iter().map(flag))
        .arg(
            Arg::new("enable-grpc")
                .long("enable-grpc")
                .num_args(0..=1)
                .default_missing_value("true")
                .value_parser(values::boolean)
                .hide(true),
        )
        .args(STOCK_FLAGS.map(|name| Arg::new(name).long(name).num_args(0..=1).hide(true)))
}

fn flag(setting: &Setting) -> Arg {
    let default = setting.placeholder.and(setting.default).or(setting.described_default);
    let default = default.map(|default| format!(" [default: {default}]")).unwrap_or_default();
    let mut flag =
        Arg::new(setting.name).long(setting.name).help(format!("{}{default}", setting.help));
    if setting.in_model_file {
        flag = flag.help_heading("Options that are also keys of berth.toml");
    }
    match setting.placeholder {
        Some(placeholder) if setting.adds_up => {
            flag.value_name(placeholder).action(ArgAction::Append)
        }
        Some(placeholder) => flag.value_name(placeholder),
        None => flag
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
    }
}

fn collect(matches: &ArgMatches) -> Layers {
    let mut layers = Layers::new();
    if matches.index_of("MODEL") > matches.index_of("model-dir") {
        layers.add("model-dir", text_of(matches, "MODEL"), &Origin::Implied("MODEL"));
    }
    for source in matches.get_many::<String>("MODEL").into_iter().flatten().skip(1) {
        layers.add("source", source, &Origin::Implied("MODEL"));
    }
    match matches.get_one::<bool>("enable-grpc") {
        Some(true) => layers.imply("grpc-port", "8081", Origin::Flag("enable-grpc")),
        Some(false) => layers.add("grpc-port", "off", &Origin::Flag("enable-grpc")),
        None => {}
    }
    for setting in SETTINGS {
        for value in matches.get_many::<String>(setting.name).into_iter().flatten() {
            layers.add(setting.name, value, &Origin::Flag(setting.name));
        }
    }
    for name in STOCK_FLAGS.into_iter().filter(|name| matches.contains_id(name)) {
        let warning = format!("--{name} is a flag of KServe's own servers, and has no effect here");
        layers.warnings.push(warning);
    }
    layers
}
