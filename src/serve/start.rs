//! From settings to models that can all answer.

use std::{path::PathBuf, sync::Arc};

use berth_codec::workflow::Datum;
use berth_config::Settings;
use berth_core::{
    error::{Error, Result},
    infer::Form,
};
use berth_runtime::{health::Health, metrics::Metrics, python::Package};
use futures_util::future::BoxFuture;

use crate::{
    app::App,
    context::RequestContext,
    dispatch::Target,
    registry::{self, Examiner, Model},
};

/// Fails unless the app's default model gives the known answers in a file.
pub type Examine = fn(Arc<App>, PathBuf) -> BoxFuture<'static, Result<()>>;

/// `package` is what Python workers run. Without `examine`, known answers are passed over.
pub async fn start(
    settings: Arc<Settings>,
    package: Package,
    examine: Option<Examine>,
) -> Result<Arc<App>> {
    let examiner = examiner(settings.clone(), examine);
    let metrics = Metrics::default();
    let health = Arc::new(Health::default());
    let registry = registry::load_all(&settings, package, &metrics, &health, examiner).await?;
    Ok(Arc::new(App::new(settings, registry, metrics, health)))
}

fn examiner(settings: Arc<Settings>, examine: Option<Examine>) -> Examiner {
    Arc::new(move |trial, model| {
        let app = Arc::new(App::new(settings.clone(), trial, Metrics::default(), Arc::default()));
        Box::pin(async move {
            probe_workflow(&app, model.clone()).await?;
            let Some(examine) = examine else { return Ok(()) };
            registry::check_known_answers(&model, |file| examine(app, file)).await
        })
    })
}

/// Each model has been probed by itself, but only a request can show that the steps fit together.
async fn probe_workflow(app: &Arc<App>, model: Arc<Model>) -> Result<()> {
    let Some(sample) = model.workflow.as_ref().and_then(|_| model.sample()) else { return Ok(()) };
    let (content_type, body) = sample?;
    let target = Target::new(RequestContext::new(app, "other", String::new()), model);
    let answer = async {
        target
            .run_workflow(
                Datum::of_body(&content_type, body)?,
                Form::Arrays,
                &target.context.memory,
            )
            .await
    };
    let heading = format!("model {:?} cannot answer its sample", target.model.name);
    let answer = target.within_deadline(answer).await;
    answer.map(drop).map_err(|error| Error::bad_input(heading).advise(error))
}
