//! What a queue or a cron may touch, and on whose word.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::jobs::{Approval, JobSpec};
use drover_model::rights::Kind;
use serde::{Deserialize, Serialize};

/// One kind of work, and the hosts on which it may be done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub module: String,
    pub run_as: Option<String>,
    /// Their names.
    pub secrets: BTreeSet<String>,
    /// Of a published module.
    pub version: Option<String>,
    pub host_ids: BTreeSet<String>,
}

impl Reach {
    pub fn new<'a>(
        job: &JobSpec,
        version: Option<String>,
        host_ids: impl IntoIterator<Item = &'a String>,
    ) -> Self {
        let host_ids = host_ids.into_iter().cloned().collect();
        Self {
            module: job.module.clone(),
            run_as: job.run_as.clone(),
            secrets: job.secret_names(),
            version,
            host_ids,
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        (&self.module, &self.run_as, &self.secrets, &self.version)
            == (&other.module, &other.run_as, &other.secrets, &other.version)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clearance {
    pub reach: Vec<Reach>,
    /// Under `for_each`: the ids of the hosts that it is about, whether or not it runs on them.
    pub subjects: BTreeSet<String>,
    /// The saved queue, if a grant that names it covers this work.
    pub granted_as: Option<String>,
    pub approval: Option<Approval>,
    /// An approver must be in one group of each of these.
    pub approver_groups: Vec<BTreeSet<String>>,
    /// Under an approval: the ids of the hosts that each target stands for.
    pub pins: BTreeMap<String, Vec<String>>,
}

impl Clearance {
    pub fn kind<'a>(&'a self, reach: &'a Reach) -> Kind<'a> {
        Kind { module: &reach.module, queue: self.granted_as.as_deref() }
    }

    pub fn host_ids(&self) -> BTreeSet<&String> {
        self.reach.iter().flat_map(|reach| &reach.host_ids).chain(&self.subjects).collect()
    }

    pub fn extend(&mut self, more: Reach) {
        match self.reach.iter_mut().find(|reach| reach.is_like(&more)) {
            Some(reach) => reach.host_ids.extend(more.host_ids),
            None => self.reach.push(more),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.reach.iter().for_each(|reach| self.extend(reach.clone()));
    }

    pub fn awaits_approval(&self) -> bool {
        self.approval.as_ref().is_some_and(|approval| approval.approver.is_none())
    }

    /// The rules under which it has been approved.
    pub fn approved_rules(&self) -> &[String] {
        self.approval
            .as_ref()
            .filter(|approval| approval.approver.is_some())
            .map_or(&[], |approval| &approval.rules)
    }

    /// Whether the other touches nothing that this does not.
    pub fn includes(&self, other: &Self) -> bool {
        let is_within = |theirs: &Reach| {
            self.reach.iter().any(|ours| ours.is_like(theirs) && ours.host_ids.is_superset(&theirs.host_ids))
        };
        other.reach.iter().all(is_within) && self.subjects.is_superset(&other.subjects)
    }

    /// Whether this one's approval also answers for the other.
    pub fn vouches_for(&self, other: &Self) -> bool {
        other
            .approval
            .iter()
            .flat_map(|needed| &needed.rules)
            .all(|rule| self.approved_rules().contains(rule))
            && self.includes(other)
    }
}
