//! Changes to one version of a model, as TorchServe's management API makes them.

use std::sync::Arc;

use berth_config::Given;
use berth_core::{
    bad_input,
    error::{Error, Kind, Result, quoted},
};
use berth_store::local_path;

use super::{
    Model, Registry,
    changes::{check_name, drain},
    found::Found,
    locate::Origin,
    policy::Change,
};

impl Registry {
    /// Adds a model, or a version of one, whose default stays. An archive has a name of its own.
    pub async fn add_version(
        self: &Arc<Self>,
        url: String,
        name: Option<String>,
        given: Vec<Given>,
    ) -> Result<Arc<Model>> {
        if local_path(&url).is_some_and(|path| !path.exists()) {
            return Err(Error::new(
                Kind::NotFound,
                format!("there is no model at {}", quoted(&url)),
            ));
        }
        let origin = Origin { url: Some(url), given, ..Origin::default() };
        let (found, store) = self.fetch(&origin).await?;
        let name = name.or_else(|| Some(found[0].label.as_ref()?.name.clone()));
        let name = name.ok_or_else(|| bad_input!("model_name is needed, as this is no archive"))?;
        check_name(&name)?;
        let versions = Vec::from_iter(found.iter().map(Found::version_text));
        let version = versions[0].clone();
        self.change(&name, Change::Load, async move |registry, name| {
            let old = registry.versions_of(&name);
            let clashes = |model: &Arc<Model>| {
                versions.contains(&model.version)
                    || versions.contains(&None)
                    || model.version.is_none()
            };
            if old.iter().any(clashes) {
                let message = format!("this version of {} is already registered", quoted(&name));
                return Err(Error::new(Kind::Conflict, message));
            }
            let new = registry.load_found(&name, origin, found, store, &[]).await?;
            registry.switch(&name, new, |all, new| _ = all.splice(..0, new)).await
        })
        .await?;
        self.get(&name, version.as_deref())
    }

    /// Loads a version again with these settings. The old one serves until then.
    pub async fn reconfigure(
        self: &Arc<Self>,
        name: &str,
        version: Option<&str>,
        given: Vec<Given>,
    ) -> Result<()> {
        let version = self.get(name, version)?.version.clone();
        let work = async move |registry: Arc<Self>, name: String| {
            let old = [registry.get(&name, version.as_deref())?];
            let mut origin = old[0].origin.clone();
            origin.given.retain(|earlier| given.iter().all(|later| later.name != earlier.name));
            origin.given.extend(given);
            let (mut found, store) = registry.fetch(&origin).await?;
            found.retain(|model| model.version_text() == version);
            let new = registry.load_found(&name, origin, found, store, &old).await?;
            let replace = |all: &mut Vec<Arc<Model>>, new: Vec<Arc<Model>>| {
                let places = all.iter_mut().filter(|model| model.version == version);
                places.zip(new).for_each(|(place, model)| *place = model);
            };
            registry.switch(&name, new, replace).await?;
            drain(old.into()).await;
            Ok(())
        };
        self.change(name, Change::Load, work).await
    }

    pub fn set_default(&self, name: &str, version: &str) -> Result<()> {
        let name = &self.get(name, Some(version))?.name;
        if let Some(all) = self.models.write().get_mut(name) {
            all.sort_by_key(|model| model.version.as_deref() == Some(version));
        }
        Ok(())
    }

    /// With no version, the default one, which can go only when it is the last.
    pub async fn remove_version(self: &Arc<Self>, name: &str, version: Option<&str>) -> Result<()> {
        let (name, version) =
            self.get(name, version).map(|model| (model.name.clone(), model.version.clone()))?;
        if self.versions_of(&name).len() == 1 {
            return self.unload(&name).await;
        }
        self.change(&name, Change::Unload, async move |registry, name| {
            let old = {
                let mut models = registry.models.write();
                let all = models.get_mut(&name);
                let all = all.filter(|all| all.last().is_some_and(|last| last.version != version));
                let message = "this is the default version; make another the default first";
                let all = all.ok_or_else(|| Error::new(Kind::Forbidden, message))?;
                Vec::from_iter(all.extract_if(.., |model| model.version == version))
            };
            drain(old).await;
            Ok(())
        })
        .await
    }
}
