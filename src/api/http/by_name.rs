//! Routes whose body names the model.

use std::sync::Arc;

use berth_codec::{Fields, Heading, generation, tasks};
use berth_config::Like;
use berth_core::{
    error::{Kind, Result},
    format::StreamFormat,
    raw::{Message, Route},
    task::Task,
};
use berth_serve::{
    Reading,
    dispatch::{Exchange, Target},
    registry::Model,
};
use bytes::Bytes;
use serde_json::Value;

use super::{
    handled::pass_on, incoming::Incoming, outgoing::Outgoing, protocol::ErrorBody,
    streaming::generation_exchange,
};
use crate::access::ADAPTER;

/// A model's hooks get the request under `hooked_path`, and a route without one is refused to them.
pub async fn generate_by_name(
    mut request: Incoming,
    hooked_path: Option<&'static str>,
    decode: fn(Fields) -> Result<generation::Decoded>,
    error_body: ErrorBody,
) -> Result<Outgoing> {
    let read = move |body: Bytes| {
        let fields = Fields::parse(&body)?;
        let model = fields.peek("model").and_then(Value::as_str).map(str::to_owned);
        Ok((body, model, decode(fields)))
    };
    let (body, model, decoded) = request.decode(Reading::Values, read).await?;
    // Only a hook could mend the body.
    if let Err(error) = &decoded
        && !request.app().registry.all().iter().any(|model| model.may_have_hooks())
    {
        return Err(error.clone());
    }
    let target = Arc::new(target_by_name(&request, model).await?);
    let answer = async {
        if let Some(path) = hooked_path
            && let Some(hooked) = Box::pin(target.through_hooks(Some(body.clone()))).await?
        {
            let envelope = request.envelope(Some("application/json"), request.header("accept"));
            let message = Message { body, route: Route::Path(path), ..envelope };
            let context = request.context.clone();
            let exchange =
                Exchange::RawStream(message, Box::new(|_, reply| pass_on(reply, context)));
            return Box::pin(hooked.dispatch(exchange)).await;
        }
        let (mut prompts, reply) = if target.parameters.is_empty() {
            decoded?
        } else {
            // The model, and so its defaults, are known only now.
            let defaults = target.parameters.clone();
            let size = body.len();
            let again = move || {
                let mut fields = Fields::parse(&body)?;
                generation::defaults::apply(&mut fields, &defaults);
                decode(fields)
            };
            drop(decoded);
            request.context.offload(size, again).await?
        };
        prompts.model = None;
        target
            .dispatch(generation_exchange((prompts, reply), StreamFormat::Events, error_body))
            .await
    };
    target.within_deadline(answer).await
}

/// `decode` is told the task that the model does by itself.
pub async fn perform_by_name(
    mut request: Incoming,
    decode: fn(Fields, Option<Task>) -> Result<tasks::Decoded>,
) -> Result<Outgoing> {
    let parse = |body: Bytes| Ok((Fields::parse(&body)?, body.len()));
    let (mut fields, size) = request.decode(Reading::Values, parse).await?;
    let target = Arc::new(target_by_name(&request, fields.take("model")?).await?);
    let task = target.model.services.task.as_ref().map(|service| service.task(None));
    let answer = async {
        let (inputs, reply) = request.context.offload(size, move || decode(fields, task)).await?;
        let encode = move |heading: &Heading, answers| {
            reply(heading, answers)?.encode(&heading.memory).map(Outgoing::json)
        };
        target.dispatch(Exchange::Task(inputs, Box::new(encode))).await
    };
    target.within_deadline(answer).await
}

pub async fn target_by_name(request: &Incoming, model: Option<String>) -> Result<Target> {
    let name = model.as_deref().filter(|name| !name.is_empty());
    match request.target(name).await {
        Err(error) if error.kind == Kind::NotFound && means_default(request, name) => {
            request.target(None).await.map_err(|_| error)
        }
        found => found,
    }
}

/// Whether a name that is no model's and no adapter's still leaves no doubt.
fn means_default(request: &Incoming, name: Option<&str>) -> bool {
    let has_no_adapters = |model: Arc<Model>| !model.adapters.iter().any(|all| all.may_have_any());
    let takes_any = matches!(request.app().settings.platform.like, Some(Like::Tgi | Like::Tei))
        && request.app().registry.default_model().is_ok_and(has_no_adapters);
    // TGI's examples and InferenceClient give every model these names.
    takes_any || matches!(name, Some("tgi" | "dummy")) || request.header(ADAPTER).is_some()
}
