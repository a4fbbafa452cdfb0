//! `berth compare`: replay requests, and say how the answers differ.

use std::{path::Path, sync::Arc};

use berth_codec::replay::{Recorded, as_line};
use berth_config::{
    ModelSettings, Origin, Settings, Variables,
    replay::{Against, Closeness, ReplaySettings},
};
use berth_core::{
    bad_input,
    error::{Error, Result},
    kind::ModelKind,
};
use berth_serve::registry::blocking;
use indicatif::ProgressBar;

use super::{
    client::{Client, Local},
    findings::Findings,
    latency::Latencies,
    page::Page,
    plot::{Axis, Plot},
    source,
    trial::{Case, Trial},
};
use crate::cli::{
    handlers::FILES,
    terminal::{on_one_line, print},
};

const SHOWN: usize = 10;
const LATENCY_HEADINGS: [&str; 4] = ["latency, ms", "p50", "p90", "p99"];
/// Ours is not for another server to see.
const KEY_VARIABLE: &str = "AGAINST_API_KEY";

/// Returns whether all agree.
pub async fn run(settings: Arc<Settings>, variables: &Variables) -> Result<bool> {
    let wanted = ReplaySettings::read(&settings.layers)?;
    let source = wanted.requests.as_deref().unwrap_or_default();
    let requests = Arc::new(source::read(source, &wanted, &settings).await?);
    let has_other = !matches!(wanted.against, Against::Recorded)
        || requests.iter().any(|request| request.reply.is_some());
    if !has_other && wanted.save.is_none() {
        return Err(bad_input!("{source} has no recorded replies")
            .advise("name the other side with --against"));
    }

    let app = berth_serve::start(settings.clone(), FILES, None).await?;
    let ours = Local::start(&app, &wanted.variant).await?;
    let other = match &wanted.against {
        Against::Model(None, variant) => Some(Local::start(&app, variant).await?),
        Against::Model(Some(layers), variant) => {
            let settings = Arc::new(Settings::read(layers.clone(), variables.platform()?)?);
            Some(Local::start(&berth_serve::start(settings, FILES, None).await?, variant).await?)
        }
        Against::Recorded | Against::Url(_) => None,
    };
    if let Some(ModelSettings { layers, kind, .. }) =
        other.as_ref().map(|other| &other.model.settings)
        && layers.without_effect_on(*kind).any(|origin| *origin == Origin::Flag("against"))
        && *kind != ModelKind::Workflow
    {
        return Err(bad_input!("{} has no effect on this kind of model", wanted.against_name));
    }
    let theirs = match &wanted.against {
        Against::Url(url) => {
            Some(Client::new(url, &ours.model, std::env::var(KEY_VARIABLE).ok().as_deref())?)
        }
        _ => other.as_ref().map(|other| other.client.clone()),
    };
    let trial = Trial {
        model: ours.model.clone(),
        ours: ours.client.clone(),
        theirs,
        ignored: wanted.ignored.clone(),
        keeps_replies: wanted.save.is_some(),
    };
    let callers = wanted.concurrency.unwrap_or(1);
    let all = requests.clone();
    let cases = blocking(move || {
        let bar = ProgressBar::new(all.len() as u64);
        let cases = trial.run(&all, callers, || bar.inc(1));
        bar.finish_and_clear();
        cases
    });
    let cases = cases.await?;

    if let Some(file) = &wanted.save {
        save(file, &ours.client, &requests, &cases)?;
        tracing::info!("the answers are saved in {}", file.display());
    }
    let findings = Findings::new(&cases, &ours.model);
    if has_other && findings.compared == 0 {
        return Err(findings
            .notes()
            .iter()
            .fold(bad_input!("no request could be compared"), Error::advise));
    }
    let own_name = settings.model_dir.as_deref().unwrap_or(&ours.model.name);
    let other_name = Some(wanted.against_name.as_str()).filter(|name| !name.is_empty());
    let names = [own_name, other_name.unwrap_or("the recorded replies")];
    if let Some(file) = &wanted.report {
        page(&findings, names, &ours.model.settings.closeness).write(file)?;
    }
    let text = match wanted.is_json {
        true => format!("{:#}", findings.to_json()),
        false if has_other => summary(&findings, names),
        false => format!("{} answers saved", cases.len()),
    };
    print(&text);
    Ok(findings.differing == 0)
}

fn save(file: &Path, client: &Client, requests: &[Recorded], cases: &[Case]) -> Result<()> {
    let mut text = String::new();
    for (request, case) in requests.iter().zip(cases) {
        let reply = case
            .reply
            .as_ref()
            .map_err(|said| bad_input!("nothing is saved, since request {} got {said}", case.id))?;
        let request = &client.as_sent(request);
        text.extend(reply.iter().map(|reply| format!("{}\n", as_line(request, reply))));
    }
    std::fs::write(file, text).map_err(|error| Error::io(file, error))
}

/// Those sides that were timed.
fn timed<'a>(
    findings: &'a Findings,
    names: [&'a str; 2],
) -> impl Iterator<Item = (&'a str, &'a Latencies)> {
    names.into_iter().zip(&findings.latencies).filter(|(_, times)| times.count() > 0)
}

fn summary(findings: &Findings, names: [&str; 2]) -> String {
    let mut lines = vec![format!("{} against {}", names[0], names[1]), findings.headline()];
    lines.extend(findings.notes().iter().map(|note| format!("  {}", on_one_line(note))));
    if findings.differing > 0 {
        lines.push("\nworst cases".into());
        lines.extend(
            findings.worst.iter().take(SHOWN).map(|finding| format!("  {}", finding.line())),
        );
    }
    let width = names.iter().map(|name| name.len() + 2).fold(LATENCY_HEADINGS[0].len(), usize::max);
    let row = |[name, a, b, c]: [&str; 4]| format!("{name:<width$}{a:>9}{b:>9}{c:>9}");
    lines.extend([String::new(), row(LATENCY_HEADINGS)]);
    for (name, times) in timed(findings, names) {
        let [a, b, c] = times.cells();
        lines.push(row([&format!("  {name}"), &a, &b, &c]));
    }
    lines.join("\n")
}

fn page(findings: &Findings, names: [&str; 2], closeness: &Closeness) -> Page {
    let mut page = Page::new(&format!("{} against {}", names[0], names[1]));
    page.verdict(&findings.headline(), findings.differing == 0);
    page.list(&findings.notes());

    let share = Axis::linear("% of requests");
    let mut latency = Plot::new("Latency", share, Axis::logarithmic("ms"));
    for (name, times) in timed(findings, names) {
        latency.line(
            name,
            (1..=100).filter_map(|percent| Some((percent as f64, times.percentile(percent)?))),
        );
    }
    page.plot(&latency);
    let gaps = Vec::from_iter(findings.cosines.iter().rev().map(|cosine| 1.0 - cosine));
    for (title, axis, values, limit) in [
        ("Numbers", "largest difference", &findings.errors, closeness.tolerance),
        ("Embeddings", "1 − cosine", &gaps, 1.0 - closeness.min_cosine),
    ] {
        // Equal numbers have no logarithm.
        const LEAST: f64 = 1e-9;
        if !values.is_empty() {
            let at = |percent: usize| values[(values.len() * percent).div_ceil(100) - 1].max(LEAST);
            let mut plot = Plot::new(title, share, Axis::logarithmic(axis));
            plot.line("", (1..=100).map(|percent| (percent as f64, at(percent))));
            plot.limit("allowed", limit.max(LEAST));
            page.plot(&plot);
        }
    }

    let row = |(name, times): (&str, &Latencies)| [&[name.to_owned()], &times.cells()[..]].concat();
    page.table("Latency, ms", &["", "p50", "p90", "p99"], timed(findings, names).map(row));
    if findings.differing > 0 {
        let rows = findings
            .worst
            .iter()
            .map(|case| vec![case.id.clone(), case.what(), case.ours.clone(), case.theirs.clone()]);
        page.table("Worst cases", &["Request", "What differs", names[0], names[1]], rows);
    }
    page
}
