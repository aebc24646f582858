//! Releases, their keys, and the updates that are wanted.

use drover_model::jobs::UPDATE;
use drover_model::releases::{Component, DesiredVersion, Release, ReleaseKey, SchedulerRollout};
use serde::{Deserialize, Serialize};

use crate::jobs::{JobRow, Owner};
use crate::{Result, Transaction};

pub const SHELF_ID: &str = "releases";
pub const AGENT_ROLLOUTS_ID: &str = "agent_rollouts";
const REMEMBERED_ROLLOUTS: usize = 10;

/// One document, since it is small and changes under one lock.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Shelf {
    /// The oldest first, in both.
    pub keys: Vec<ReleaseKey>,
    pub releases: Vec<Release>,
    pub desired: Option<DesiredVersion>,
    /// Whose rights the jobs of `desired` have.
    pub desired_by: Owner,
    pub rollout: Option<SchedulerRollout>,
}

impl Shelf {
    /// Those that the present key has signed, newest first.
    pub fn usable(&self, component: Component) -> impl Iterator<Item = &Release> {
        let key = self.keys.last().map(|key| &key.public_key);
        self.releases
            .iter()
            .rev()
            .filter(move |release| release.component == component && Some(&release.public_key) == key)
    }
}

/// The ids of the latest `agent-update` jobs, newest first. No index finds a job by its module.
#[derive(Default, Serialize, Deserialize)]
pub struct AgentRollouts(pub Vec<String>);

impl Transaction {
    pub(crate) async fn note_rollouts(&mut self, jobs: &[JobRow]) -> Result<()> {
        let mut ids: Vec<String> = jobs
            .iter()
            .rev()
            .filter(|job| job.record.spec.module == UPDATE)
            .map(|job| job.record.id.clone())
            .collect();
        if ids.is_empty() {
            return Ok(());
        }
        ids.extend(self.document::<AgentRollouts>(AGENT_ROLLOUTS_ID).await?.unwrap_or_default().0);
        ids.truncate(REMEMBERED_ROLLOUTS);
        self.put(&AgentRollouts(ids)).await
    }
}
