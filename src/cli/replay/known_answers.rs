//! Puts a model's known answers to it, before it takes traffic.

use std::{path::PathBuf, sync::Arc};

use berth_config::replay::Variant;
use berth_core::{
    bad_input,
    error::{Error, Result},
};
use berth_serve::{App, registry::blocking};
use futures_util::future::BoxFuture;

use super::{client::Local, findings::Findings, source, trial::Trial};

const SHOWN: usize = 3;

pub fn examine(app: Arc<App>, file: PathBuf) -> BoxFuture<'static, Result<()>> {
    // The port is closed even if the load is given up.
    let exam = tokio::spawn(async move {
        let requests =
            source::read_first(&file.to_string_lossy(), usize::MAX, &app.settings).await?;
        if let Some(open) = requests.iter().find(|request| request.reply.is_none()) {
            let error = Error::bad_file(&file, format!("{} has no response", open.id));
            return Err(error.advise("berth compare --save writes such a file"));
        }
        let local = Local::start(&app, &Variant::default()).await?;
        let model = local.model.clone();
        let trial = Trial {
            model: model.clone(),
            ours: local.client.clone(),
            theirs: None,
            ignored: Vec::new(),
            keeps_replies: false,
        };
        let cases = blocking(move || trial.run(&requests, 1, || {})).await;
        local.stop().await;
        let Findings { compared, differing, worst, .. } = Findings::new(&cases?, &model);
        if differing == 0 {
            tracing::info!(model = model.name, count = compared, "it gives its known answers");
            return Ok(());
        }
        let error = bad_input!(
            "it fails {differing} of the {compared} known answers in {}",
            file.display()
        );
        let error =
            worst.iter().take(SHOWN).fold(error, |error, finding| error.advise(finding.line()));
        Err(error.advise("berth compare shows them all; --tolerance and --min-cosine allow more"))
    });
    Box::pin(async { exam.await.map_err(|_| Error::internal("asking it ended in a panic"))? })
}
