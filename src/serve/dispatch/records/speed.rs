//! Times a model on records like its own example.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_codec::{
    records::{Input, Layout, Record, Records, Scope, Source},
    workflow::Datum,
};
use berth_config::Speed;
use berth_core::records::RecordFormat;
use serde_json::{Value, json};

use super::layout::expected_by;
use crate::{dispatch::target::Target, registry::Service};

/// SageMaker waits for the offer.
const MOST_TIME: Duration = Duration::from_secs(20);
/// A run that takes this long is not mostly overhead.
const ENOUGH_TIME: Duration = Duration::from_millis(400);
const MOST_RECORDS: usize = 4096;
const MOST_BYTES: usize = 4 << 20;
/// A file holds more records the shorter they are, so these sizes are on the small side.
const BYTES_PER_NUMBER: usize = 4;
const BYTES_PER_IMAGE: usize = 20 << 10;
const PROMPT: &str = "Write a short story about a harbour in the winter.";

impl Target {
    /// `None` if no record is known that the model answers. It is measured once.
    pub async fn speed(self: &Arc<Self>) -> Option<Speed> {
        *self.context.app.speed.get_or_init(|| self.measure()).await
    }

    async fn measure(self: &Arc<Self>) -> Option<Speed> {
        let (input, bytes) = self.example()?;
        let expected = expected_by(&self.model, Scope::Body);
        let layout = Arc::new(Layout::new(Source::File, Vec::new(), expected));
        let mut latency = None;
        let mut count = 1;
        loop {
            let all = Vec::from_iter((1..=count).map(|line| Record::new(line, Ok(input.clone()))));
            let records = Records::new(all, layout.clone());
            let started = Instant::now();
            let answers = self.answer_records(records, RecordFormat::JsonLines);
            if let Ok(answers) = tokio::time::timeout(MOST_TIME, answers).await {
                answers.ok().filter(|(_, tally)| tally.marked == 0)?;
            }
            let time = started.elapsed();
            let speed = Speed {
                latency: latency.get_or_insert(time).as_secs_f64(),
                seconds_per_mb: time.as_secs_f64() * f64::from(1 << 20) / (count * bytes) as f64,
            };
            count *= 8;
            if time > ENOUGH_TIME || count > MOST_RECORDS || count * input.size() > MOST_BYTES {
                return Some(speed);
            }
        }
    }

    /// With the bytes that it would take in a file.
    fn example(&self) -> Option<(Input, usize)> {
        let model = &self.model;
        let of_text = |request: Value, bytes| Some((Input::Json(request.to_string()), bytes));
        if let Some(request) = model.tensor_info().and_then(|info| info.warmed_with) {
            let mut inputs = request.inputs;
            let mut numbers = 0;
            for input in &mut inputs {
                input.values.tensor.rows().filter(|&rows| rows > 0)?;
                let row = input.values.slice_rows(0..1);
                input.values = row.reshaped(row.tensor.row_shape()).ok()?;
                numbers += row.tensor.elements().len();
            }
            let most = if model.service().takes_images() { BYTES_PER_IMAGE } else { usize::MAX };
            let bytes = (BYTES_PER_NUMBER * numbers).clamp(1, most);
            return of_text(Datum::of_inputs(inputs).to_json().ok()?, bytes);
        }
        match model.service() {
            Service::Generate => {
                of_text(json!({"inputs": PROMPT, "ignore_eos": true}), PROMPT.len())
            }
            Service::Task(_) => {
                let (texts, mut parameters) = model.services.task.as_ref()?.example(None)?;
                parameters.as_object_mut()?.extend(self.parameters.clone());
                let bytes = texts.iter().map(String::len).sum();
                of_text(json!({"inputs": [texts], "parameters": parameters}), bytes)
            }
            _ => {
                let (media_type, body) = model.sample()?.ok()?;
                let bytes = body.len().max(1);
                Some((Input::File(media_type, body), bytes))
            }
        }
    }
}
