//! `berth bench`: raise the load in steps, and say what each gives.

use std::{sync::Arc, time::Duration};

use berth_codec::replay::{Body, Recorded};
use berth_config::{Settings, replay::ReplaySettings};
use berth_core::{bad_input, error::Result};
use berth_serve::{
    example::{Content, Example},
    registry::{Model, Service, blocking},
};
use serde_json::{Value, json};

use super::{
    client::Local,
    latency::rounded,
    load::{Load, Step},
    page::Page,
    plot::{Axis, Plot},
    source,
};
use crate::cli::{
    handlers::FILES,
    terminal::{on_one_line, print},
};

const USUAL_CALLERS: usize = 256;
/// With no target, it ends once four times the callers get less than this many times the rate.
const LEAST_GAIN: f64 = 1.05;
/// Within this part of the callers, a closer answer would be noise.
const PRECISION: usize = 8;
const HEADINGS: [&str; 6] = ["callers", "requests/s", "p50 ms", "p90 ms", "p99 ms", "failed"];
const FILLER: &str = "The river runs past the old mill, and on through the fields to the sea. ";

/// Returns whether some load meets the target, if there is one.
pub async fn run(settings: Arc<Settings>) -> Result<bool> {
    let wanted = ReplaySettings::read(&settings.layers)?;
    let given = match &wanted.requests {
        Some(source) => Some(source::read(source, &wanted, &settings).await?),
        None => None,
    };
    let app = berth_serve::start(settings.clone(), FILES, None).await?;
    let local = Local::start(&app, &wanted.variant).await?;
    let request = match given {
        Some(all) => Box::new(move |number: usize| all[number % all.len()].clone()),
        None => made_up(&local.model).await?,
    };
    let load =
        Load { client: local.client.clone(), request, time: wanted.step_time, sent: 0.into() };
    let ReplaySettings { p99, is_json, concurrency, .. } = wanted;
    let show = move |line: &str| {
        if !is_json {
            print(line);
        }
    };
    let steps = blocking(move || {
        let first = load.client.send(&(load.request)(0))?;
        if !first.is_good() {
            return Err(bad_input!("the first request got {}", first.summary()));
        }
        show(&row(HEADINGS));
        climb(&load, concurrency.unwrap_or(USUAL_CALLERS), p99, |step| show(&row(cells(step))))
    });
    let steps = steps.await?;

    let chosen = p99.and_then(|p99| steps.iter().take_while(|step| step.meets(p99)).last());
    let notes = notes(&steps, p99, chosen);
    let plot = plot(&steps, p99);
    show(&format!("\n{}\n{}", plot.to_text(), notes.join("\n")));
    if let Some(file) = &wanted.report {
        let mut page = Page::new(settings.model_dir.as_deref().unwrap_or(&local.model.name));
        page.verdict(&notes[0], p99.is_none() || chosen.is_some());
        page.list(&notes[1..]);
        page.plot(&plot);
        page.table("Steps", &HEADINGS, steps.iter().map(|step| cells(step).to_vec()));
        page.write(file)?;
    }
    if is_json {
        let step = |step: &Step| json!({"concurrency": step.callers, "requests_per_second": step.rate, "latency_ms": step.latencies.to_json(), "answered": step.latencies.count(), "failed": step.failures.len()});
        let outcome = json!({"steps": Value::from_iter(steps.iter().map(step)), "concurrency": chosen.map(|step| step.callers)});
        print(&format!("{outcome:#}"));
    }
    Ok(p99.is_none() || chosen.is_some())
}

/// A generator's prompts all differ, so that the prefix cache does not answer for it.
async fn made_up(model: &Model) -> Result<Box<dyn Fn(usize) -> Recorded + Send + Sync>> {
    let unknown =
        || bad_input!("no request that it answers is known").advise("set --requests, or --sample");
    let Example { path, content } = model.example(true).await.ok_or_else(unknown)?;
    let recorded = move |request| Recorded {
        id: "made up".into(),
        path: path.clone(),
        request,
        ..Recorded::default()
    };
    let (Service::Generate, Content::Json(body)) = (model.service(), &content) else {
        let body = content.into_body();
        return Ok(Box::new(move |_| recorded(body.clone())));
    };
    let mut body = body.clone();
    let options = if body["parameters"].is_object() { &mut body["parameters"] } else { &mut body };
    options["ignore_eos"] = true.into();
    let longest = model.services.info.text.as_ref().map_or(0, |text| text.max_length);
    let filler = FILLER.repeat(if longest >= 512 { 4 } else { 0 });
    Ok(Box::new(move |number| {
        let mut body = body.clone();
        for place in ["/inputs", "/prompt", "/messages/0/content"] {
            if let Some(Value::String(text)) = body.pointer_mut(place) {
                *text = format!("{number}. {filler}{text}");
            }
        }
        recorded(Body::json(&body))
    }))
}

/// Doubles the callers, and then halves the gap around the target. Returns the steps in order.
fn climb(
    load: &Load,
    most: usize,
    p99: Option<Duration>,
    show: impl Fn(&Step),
) -> Result<Vec<Step>> {
    let hold = |callers| load.hold(callers).inspect(&show);
    let mut steps = vec![hold(1)?];
    while let [.., last] = &steps[..]
        && last.callers < most
    {
        let goes_on = match (p99, &steps[..]) {
            (Some(p99), _) => last.meets(p99),
            (None, [.., earlier, _, _]) => last.rate >= LEAST_GAIN * earlier.rate,
            (None, _) => true,
        };
        if !goes_on {
            break;
        }
        steps.push(hold(most.min(2 * last.callers))?);
    }
    while let Some(over @ 1..) = p99.and_then(|p99| steps.iter().position(|step| !step.meets(p99)))
    {
        let [low, high] = [over - 1, over].map(|index| steps[index].callers);
        if high - low <= (low / PRECISION).max(1) {
            break;
        }
        steps.insert(over, hold(low.midpoint(high))?);
    }
    Ok(steps)
}

fn cells(step: &Step) -> [String; 6] {
    let [p50, p90, p99] = step.latencies.cells();
    [step.callers.to_string(), rounded(step.rate), p50, p90, p99, step.failures.len().to_string()]
}

fn row(cells: [impl std::fmt::Display; 6]) -> String {
    cells.iter().map(|cell| format!("{cell:>12}")).collect()
}

/// The conclusion comes first.
fn notes(steps: &[Step], p99: Option<Duration>, chosen: Option<&Step>) -> Vec<String> {
    let describe = |step: &Step| {
        format!(
            "{} requests a second at a concurrency of {}, with a p99 of {} ms",
            rounded(step.rate),
            step.callers,
            rounded(step.p99())
        )
    };
    let fastest = steps.iter().max_by(|a, b| a.rate.total_cmp(&b.rate)).unwrap_or(&steps[0]);
    let mut notes = match (p99, chosen) {
        (None, _) => vec![format!("at its fastest: {}", describe(fastest))],
        (Some(p99), None) => vec![format!(
            "no load stays within {p99:?} and has no failures: {}",
            describe(&steps[0])
        )],
        (Some(p99), Some(step @ Step { callers, .. })) => vec![
            format!("within {p99:?}: {}", describe(step)),
            format!(
                "SageMaker: track SageMakerVariantConcurrentRequestsPerModelHighResolution, with a TargetValue of {callers}"
            ),
            format!("KServe: scaleMetric: concurrency, and scaleTarget: {callers}"),
        ],
    };
    let judged = chosen.unwrap_or(fastest);
    if chosen.is_some_and(|step| step.callers == steps[steps.len() - 1].callers) {
        notes.push("that was the highest load; --concurrency raises it".into());
    }
    if judged.latencies.count() < 100 {
        notes.push(format!(
            "that p99 is the slowest of only {} answers; raise --step-time for a better one",
            judged.latencies.count()
        ));
    }
    let failure = steps.iter().find_map(|step| step.failures.first());
    notes.extend(failure.map(|said| format!("the first failure was {}", on_one_line(said))));
    notes
}

fn plot(steps: &[Step], p99: Option<Duration>) -> Plot {
    let mut plot = Plot::new(
        "Throughput against latency",
        Axis::linear("requests a second"),
        Axis::logarithmic("ms"),
    );
    for (name, percent) in [("p50", 50), ("p99", 99)] {
        plot.line(
            name,
            steps.iter().filter_map(|step| Some((step.rate, step.latencies.percentile(percent)?))),
        );
    }
    if let Some(p99) = p99 {
        plot.limit("target", 1e3 * p99.as_secs_f64());
    }
    plot
}
