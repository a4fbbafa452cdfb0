//! Routes whose body names the model.

use std::sync::Arc;

use berth_codec::{Fields, generation};
use berth_core::{
    error::{Kind, Result},
    format::{InvocationsFormat, StreamFormat},
    raw::{Message, Route},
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
        let (mut prompts, reply) = decoded?;
        prompts.model = None;
        target
            .dispatch(generation_exchange((prompts, reply), StreamFormat::Events, error_body))
            .await
    };
    target.within_deadline(answer).await
}

pub async fn target_by_name(request: &Incoming, model: Option<String>) -> Result<Target> {
    // TGI's own examples give every model this name.
    let is_tgi = |model: Arc<Model>| model.settings.text.format == Some(InvocationsFormat::Tgi);
    let is_placeholder = |name: &str| {
        name.is_empty()
            || (name == "tgi" && request.app().registry.default_model().is_ok_and(is_tgi))
    };
    match request.target(model.as_deref().filter(|name| !is_placeholder(name))).await {
        // SageMaker's header has named the adapter, whatever the client has put in `model`.
        Err(error) if error.kind == Kind::NotFound && request.header(ADAPTER).is_some() => {
            request.target(None).await.map_err(|_| error)
        }
        found => found,
    }
}
