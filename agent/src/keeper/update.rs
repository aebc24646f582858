//! The keeper's part in `agent-update`: it stores the build, has the agent try it, and sees which comes back.

use std::sync::Arc;

use anyhow::{Context, bail};
use drover_link::Link;
use drover_model::releases::{self, Component, Release};
use drover_schema::methods::Propose;
use drover_schema::{Attachment, Instruct, Proposal, ReleaseKey};
use drover_update::{Builds, signing};
use tokio::sync::{Mutex, MutexGuard, watch};

use super::transfer::Uplink;

type Attached = Option<(Arc<Attachment>, Link)>;

#[derive(Default)]
pub struct Updates {
    /// The last agent to attach that was not on trial.
    agent: watch::Sender<Attached>,
    one_at_a_time: Mutex<()>,
}

/// A build that has passed every check. Nothing has changed yet.
pub struct Staged<'a> {
    agents: watch::Receiver<Attached>,
    proposal: Proposal,
    _turn: MutexGuard<'a, ()>,
}

fn version_of((attachment, _): &(Arc<Attachment>, Link)) -> &str {
    attachment.version.as_deref().unwrap_or_default()
}

impl Updates {
    pub fn note(&self, attachment: &Arc<Attachment>, agent: &Link) {
        if attachment.version.is_some() {
            self.agent.send_replace(Some((attachment.clone(), agent.clone())));
        }
    }

    /// `None` if the agent is of that version already.
    pub async fn stage(&self, instruct: &Instruct, uplink: &Uplink) -> anyhow::Result<Option<Staged<'_>>> {
        let (build, blob) =
            instruct.build.clone().zip(instruct.content.clone()).context("the instruction has no release")?;
        let (turn, mut agents) = (self.one_at_a_time.lock().await, self.agent.subscribe());
        if agents.borrow().as_ref().is_some_and(|agent| version_of(agent) == build.version) {
            return Ok(None);
        }
        let release = Release {
            component: Component::Agent,
            version: build.version,
            platform: build.platform,
            signature: build.signature,
            digest: blob.digest.clone(),
            ..Release::default()
        };
        let folder = std::env::current_dir()?;
        signing::check(&folder, &ReleaseKey::pairs(&build.keys), &release)?;
        Builds::new(&folder, Component::Agent).stage(&blob.digest, uplink.fetch(&blob)).await?;
        agents.wait_for(|agent| agent.as_ref().is_some_and(|(_, link)| !link.is_closed())).await?;
        let proposal = Proposal {
            version: release.version,
            digest: release.digest,
            within_s: releases::within_s(&instruct.param.clone().unwrap_or_default())? as i32,
            attempt: instruct.execution_id().into(),
        };
        Ok(Some(Staged { agents, proposal, _turn: turn }))
    }
}

impl Staged<'_> {
    /// Returns the version that was replaced. It has no deadline: until an agent is back, nothing true could be
    /// said, and there would be nobody to say it to.
    pub async fn swap(mut self) -> anyhow::Result<String> {
        let before = self.agents.borrow_and_update().clone().expect("waited for");
        before.1.notify::<Propose>(&self.proposal);
        self.agents.changed().await?;
        let (after, Proposal { version, attempt, .. }) =
            (self.agents.borrow().clone().expect("it is never unset"), self.proposal);
        if version_of(&after) == version {
            return Ok(version_of(&before).into());
        }
        let failure = after.0.failure.as_deref().filter(|_| after.0.failed_attempt == Some(attempt));
        bail!(
            "version {version} was rolled back, and {} runs: {}",
            version_of(&after),
            failure.unwrap_or("the update was cut short")
        )
    }
}
