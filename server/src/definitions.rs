//! The latest version of each saved queue, in memory, so that a cron can start one without a query.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::jobs::{JobSpec, SHELL};
use drover_model::names::{self, shorten};
use drover_model::queues::{QueueDefinition, QueueSpec};
use drover_model::{Error, Result};
use drover_store::Store;
use drover_store::documents::DefinitionRecord;
use drover_store::jobs::Params;
use parking_lot::RwLock;

#[derive(Default)]
pub struct Definitions {
    /// By name, in lower case.
    pub latest: RwLock<BTreeMap<String, Arc<QueueDefinition>>>,
    /// Held from reading a definition until its change is committed and applied here.
    pub changing: tokio::sync::Mutex<()>,
}

/// What a request for a queue comes to, whether it gave steps or a name.
pub struct Source {
    pub spec: Arc<QueueSpec>,
    pub definition: Option<(String, u32)>,
    pub granted_as: Option<String>,
    pub values: Params,
    pub reason: Option<String>,
}

pub fn no_such_definition(name: &str) -> Error {
    Error::not_found(format!("there is no saved queue {:?}", shorten(name, 80)))
}

impl Definitions {
    pub async fn load(&self, store: &Store) -> drover_store::Result<()> {
        let _alone = self.changing.lock().await;
        let records = store.read().await?.documents::<DefinitionRecord>().await?;
        let kept = records.into_iter().filter(|record| !record.is_removed);
        *self.latest.write() = kept.map(|record| (record.key, record.latest.into())).collect();
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<Arc<QueueDefinition>> {
        self.latest.read().get(&name.to_lowercase()).cloned().ok_or_else(|| no_such_definition(name))
    }

    /// `saved` is the version that the request names, if it names one.
    pub fn source(&self, mut request: QueueSpec, saved: Option<&QueueDefinition>) -> Result<Source> {
        let (given, reason) = (request.values.take().unwrap_or_default(), request.reason.take());
        names::text("the reason", reason.as_deref())?;
        let is_bare =
            QueueSpec { definition: None, version: None, ..request.clone() } == QueueSpec::default();
        let spec = match saved {
            Some(saved) if is_bare => saved.spec.clone().unwrap_or_default(),
            Some(_) => {
                return Err(Error::invalid(
                    "with `definition`, only `version`, `values` and `reason` may be given",
                ));
            }
            None => request,
        };
        let values = spec.fill_values(&given)?;
        let as_params = values.clone().into_iter().chain([("command".into(), "true".into())]).collect();
        JobSpec { module: SHELL.into(), params: Some(as_params), ..JobSpec::default() }.validate()?;
        // An older version may have been replaced because it did too much.
        let is_latest = |saved: &&QueueDefinition| {
            self.get(&saved.name).is_ok_and(|latest| latest.version == saved.version)
        };
        Ok(Source {
            spec: spec.into(),
            definition: saved.map(|saved| (saved.name.clone(), saved.version)),
            granted_as: saved.filter(is_latest).map(|saved| saved.name.to_lowercase()),
            values,
            reason,
        })
    }

    /// For a cron, which always runs the latest version.
    pub fn latest_source(&self, request: QueueSpec) -> Result<Source> {
        let saved = request.definition.as_deref().map(|name| self.get(name)).transpose()?;
        self.source(request, saved.as_deref())
    }
}
