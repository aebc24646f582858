//! Queues: steps with dependencies between them, and saved definitions of them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde::de::{self, value::MapAccessDeserializer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::jobs::{Approval, Consent, ExecutionState};
use crate::params::ParamSpec;
use crate::{Page, Timestamp};

words! {
    /// `draft` is a queue that is being put together step by step.
    pub enum QueueState {
        Running = "running",
        Draft = "draft",
        AwaitingApproval = "awaiting_approval",
        Paused = "paused",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

words! {
    /// `waiting` is for a person. `lost` holds the queue until a result or a person settles it.
    pub enum StepState {
        Pending = "pending",
        Waiting = "waiting",
        Running = "running",
        Retrying = "retrying",
        Lost = "lost",
        Succeeded = "succeeded",
        Failed = "failed",
        Skipped = "skipped",
        Cancelled = "cancelled",
    }
}

words! {
    /// A step runs if all that it needs succeeded, if one of them failed, or however they ended.
    pub enum When {
        Success = "success",
        Failure = "failure",
        Always = "always",
    }
}

words! {
    /// What to do about hosts on which it is not known whether a step ran.
    pub enum LostAs {
        Failed = "failed",
        Succeeded = "succeeded",
        Retry = "retry",
    }
}

impl QueueState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

impl StepState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Skipped | Self::Cancelled)
    }
}

files! {
    /// Give either `steps`, or the name of a saved `definition`.
    pub struct QueueSpec {
        pub name: Option<String>,
        /// By name. Each reaches every command as `DROVER_PARAM_<NAME>`.
        pub params: Option<BTreeMap<String, ParamSpec>>,
        pub for_each: Option<ForEach>,
        /// How many steps may run at once. The default is 1,000.
        pub max_parallel: Option<u32>,
        pub steps: Option<Vec<StepSpec>>,
        pub definition: Option<String>,
        /// Of the definition. The default is its latest.
        pub version: Option<u32>,
        /// The parameters' values for this run.
        pub values: Option<BTreeMap<String, Value>>,
        /// Why, for the audit log and for approvers.
        pub reason: Option<String>,
    }

    /// Runs the whole graph once for each of these hosts, its subject.
    pub struct ForEach {
        pub target: String,
        /// As for a job. The default is `1`.
        pub batch: Option<String>,
        pub batch_wait_s: Option<u32>,
        /// The default is `0`.
        pub max_failures: Option<String>,
    }

    /// A job and its place in the graph. The fields from `params` on are those of a job.
    pub struct StepSpec {
        pub id: String,
        pub needs: Option<Vec<String>>,
        /// Steps of other queues that must succeed first.
        pub waits_for: Option<Vec<OtherStep>>,
        pub when: Option<When>,
        /// Wait for a person before this step. It may then have nothing to run.
        pub confirm: Option<bool>,
        /// How many more times to try the hosts on which it failed.
        pub retries: Option<u32>,
        /// The pause before the first retry. It doubles for each next one. The default is 5.
        pub backoff_s: Option<u32>,
        /// A target, or `{step: ID, states: […]}`. Under `for_each` the default is the subject.
        pub target: Option<StepTarget>,
        /// A command: short for the module `shell`.
        pub run: Option<String>,
        pub module: Option<String>,
        pub params: Option<BTreeMap<String, String>>,
        pub timeout_s: Option<u32>,
        pub deliver_within_s: Option<u32>,
        pub run_as: Option<String>,
        pub batch: Option<String>,
        pub batch_wait_s: Option<u32>,
        pub max_failures: Option<String>,
        pub secrets: Option<BTreeMap<String, String>>,
    }

    pub struct OtherStep {
        pub queue: String,
        pub step: String,
    }

    /// The hosts on which an earlier step ran, or those on which it ended in one of `states`.
    pub struct HostsOfStep {
        pub step: String,
        pub states: Option<BTreeSet<ExecutionState>>,
    }
}

inputs! {
    pub struct Resumption {
        /// Required if a step is `lost`.
        pub lost: Option<LostAs>,
    }

    pub struct QueueText {
        /// YAML or JSON.
        pub text: String,
    }

    pub struct DraftSpec {
        pub target: String,
        pub module: String,
        pub params: Option<BTreeMap<String, String>>,
        /// The ids of earlier draft steps. Those not yet submitted join this one's queue.
        pub needs: Option<Vec<String>>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum StepTarget {
    Hosts(String),
    Step(HostsOfStep),
}

/// By hand, since an untagged enum would not say which key is misspelt.
impl<'de> Deserialize<'de> for StepTarget {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = StepTarget;

            fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.write_str("a target in quotes, or {step: ID}")
            }

            fn visit_str<E>(self, text: &str) -> Result<StepTarget, E> {
                Ok(StepTarget::Hosts(text.into()))
            }

            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<StepTarget, M::Error> {
                HostsOfStep::deserialize(MapAccessDeserializer::new(map)).map(StepTarget::Step)
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl schemars::JsonSchema for StepTarget {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "StepTarget".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"oneOf": [{"type": "string"}, HostsOfStep::json_schema(generator)]})
    }
}

outputs! {
    /// One run of a graph of steps.
    pub struct Queue {
        pub id: String,
        pub name: Option<String>,
        pub state: QueueState,
        /// The saved definition that it runs, and which version of it.
        pub definition: Option<String>,
        pub version: Option<u32>,
        /// Every parameter, defaults included, as the commands get it.
        pub values: BTreeMap<String, String>,
        pub reason: Option<String>,
        pub owner: String,
        /// Why it paused or stopped.
        pub note: Option<String>,
        pub approval: Option<Approval>,
        pub cron_id: Option<String>,
        pub created_at: Timestamp,
        pub ended_at: Option<Timestamp>,
        /// The hosts that it may touch. This and the next two are null in lists.
        pub hosts: Option<Vec<String>>,
        pub spec: Option<QueueSpec>,
        /// Under `for_each`, each step once for each subject.
        pub steps: Option<Vec<Step>>,
    }

    pub struct Step {
        pub id: String,
        pub subject: Option<String>,
        pub state: StepState,
        /// The latest attempt.
        pub job_id: Option<String>,
        /// Every attempt, oldest first.
        pub job_ids: Vec<String>,
        pub note: Option<String>,
        pub confirmed_by: Option<String>,
        pub started_at: Option<Timestamp>,
        pub ended_at: Option<Timestamp>,
    }

    /// One version of a saved queue. A version never changes.
    pub struct QueueDefinition {
        pub name: String,
        pub version: u32,
        /// Null in lists.
        pub spec: Option<QueueSpec>,
        pub saved_by: String,
        pub saved_at: Timestamp,
    }

    /// Either `spec` or `problem`.
    pub struct QueueCheck {
        pub spec: Option<QueueSpec>,
        pub problem: Option<String>,
        /// Of the problem, from 1.
        pub line: Option<u32>,
    }

    pub struct DraftStep {
        /// It also stands for the step's whole queue.
        pub id: String,
    }
}

operations! {
    /// Starts a queue. Over REST the body may also be YAML.
    CreateQueue "createQueue" Post "/queues" "queue.create" {
        pub input: QueueSpec,
        /// Hold the reply until the queue ends, for at most this many seconds (up to 3600).
        pub wait: Option<u32>,
        /// A repeat of the request with the same key returns the first queue and starts nothing.
        pub idempotency_key: Option<String>,
    } -> Queue;

    /// Lists, newest first, the queues all of whose hosts you can see.
    ListQueues "queues" Get "/queues" "queue.list" {
        pub state: Option<QueueState>,
        /// Only those of this name. A page may then end early, and still have a `next`.
        pub name: Option<String>,
        /// Only the running ones in which a step waits to be confirmed.
        pub waiting: Option<bool>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Queue>;

    /// Shows a queue.
    GetQueue "queue" Get "/queues/{id}" "queue.read" {
        pub id: String,
        pub wait: Option<u32>,
        /// Leave out the hosts, the spec and the steps.
        pub brief: Option<bool>,
    } -> Queue;

    /// Cancels a queue's running jobs, and starts no more steps. An approver rejects a queue this way.
    StopQueue "stopQueue" Post "/queues/{id}/stop" "queue.stop" { pub id: String, pub wait: Option<u32> } -> Queue;

    /// Lets a paused queue go on, or runs what did not succeed in an ended one, with your rights.
    ResumeQueue "resumeQueue" Post "/queues/{id}/resume" "queue.resume" {
        pub id: String,
        pub input: Option<Resumption>,
        pub wait: Option<u32>,
    } -> Queue;

    /// Lets a step that waits for a person go on.
    ConfirmStep "confirmStep" Post "/queues/{id}/steps/{step}/confirm" "queue.confirm" {
        pub id: String,
        pub step: String,
        /// Under `for_each`. The default is every subject for which it waits now.
        pub subject: Option<String>,
        pub wait: Option<u32>,
    } -> Queue;

    /// Approves someone else's queue, which then starts on the hosts that it shows.
    ApproveQueue "approveQueue" Post "/queues/{id}/approve" "queue.approve" {
        pub id: String,
        pub input: Option<Consent>,
        pub wait: Option<u32>,
    } -> Queue;

    /// Reads a queue file, and checks all that does not depend on the fleet. Nothing runs.
    CheckQueue "checkQueue" Post "/queue-checks" "queue.check" { pub input: QueueText } -> QueueCheck;

    /// Adds a draft step, for a client that builds a queue a step at a time. Nothing runs yet.
    CreateDraft "createDraft" Post "/queue-drafts" "queue.draft" { pub input: DraftSpec } -> DraftStep;

    /// Starts the queue that a draft step is part of. Doing it again starts nothing.
    SubmitDraft "submitDraft" Post "/queue-drafts/{id}/submit" "queue.submit" { pub id: String, pub wait: Option<u32> } -> Queue;

    /// Saves a queue under a name. If it differs from the latest version, it is the next.
    SaveQueue "saveQueue" Put "/queue-definitions/{name}" "queue_definition.save" {
        pub name: String,
        pub input: QueueSpec,
    } -> QueueDefinition;

    /// Lists the latest version of each saved queue that you can see.
    ListQueueDefinitions "queueDefinitions" Get "/queue-definitions" "queue_definition.list" {
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<QueueDefinition>;

    /// Shows a saved queue.
    GetQueueDefinition "queueDefinition" Get "/queue-definitions/{name}" "queue_definition.read" {
        pub name: String,
        /// The default is the latest.
        pub version: Option<u32>,
    } -> QueueDefinition;

    /// Removes a saved queue that no cron runs. Its runs stay.
    RemoveQueueDefinition "removeQueueDefinition" Delete "/queue-definitions/{name}" "queue_definition.remove" {
        pub name: String,
    } -> QueueDefinition;
}
