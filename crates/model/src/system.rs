//! Schedulers, live events, settings and webhooks.

use std::collections::BTreeSet;

use crate::{Page, Timestamp};

words! {
    /// `resync` opens every stream, and follows any gap in it: read again whatever you show.
    /// The last four say only that something of their kind has changed; `config` is access, modules, secrets, settings, webhooks and saved queues.
    pub enum EventKind {
        Resync = "resync",
        Host = "host",
        Job = "job",
        Execution = "execution",
        Output = "output",
        Queue = "queue",
        Step = "step",
        Cron = "cron",
        Config = "config",
        Audit = "audit",
        Cluster = "cluster",
    }
}

impl EventKind {
    /// Such an event names nothing, and is sent only to those who ask for it.
    pub fn is_hint(self) -> bool {
        matches!(self, Self::Cron | Self::Config | Self::Audit | Self::Cluster)
    }
}

words! {
    pub enum WebhookEvent {
        JobEnded = "job_ended",
        JobFailed = "job_failed",
        QueueEnded = "queue_ended",
        QueueFailed = "queue_failed",
        CronFailing = "cron_failing",
        CronOverdue = "cron_overdue",
        HostOffline = "host_offline",
        ApprovalWaiting = "approval_waiting",
    }
}

words! {
    pub enum DeliveryState {
        Pending = "pending",
        Delivered = "delivered",
        Failed = "failed",
    }
}

outputs! {
    pub struct Scheduler {
        pub id: String,
        pub leader: bool,
        pub ready: bool,
        pub url: String,
        pub version: String,
        /// The languages whose Processors and Taskers it can run.
        pub runtimes: Vec<crate::modules::Language>,
        /// Rises each time that a scheduler becomes the leader.
        pub epoch: i64,
        pub started_at: Timestamp,
        /// What agents dial.
        pub address: String,
        /// How many agents have their link to it.
        pub agents: u32,
        /// It takes no agents, and leads only if no other can.
        pub draining: bool,
        /// Whether ZooKeeper lists it. Null if that is not known.
        pub registered: Option<bool>,
        /// Why it is not ready.
        pub problem: Option<String>,
    }

    /// The cluster as the scheduler that answers sees it. Standalone is a cluster of one, with no ZooKeeper.
    pub struct Cluster {
        /// The one that answers.
        pub scheduler_id: String,
        pub leader_id: Option<String>,
        pub database: Dependency,
        pub zookeeper: Option<Dependency>,
        /// The addresses of the schedulers that have fallen silent within the last hour, without stopping.
        pub silent: Vec<String>,
        /// How many hosts are online and not registered in ZooKeeper, or the reverse. Null if that is not known.
        pub mismatched_hosts: Option<u32>,
    }

    pub struct Dependency {
        pub name: String,
        pub ok: bool,
        pub problem: Option<String>,
    }

    /// Something has changed.
    pub struct Event {
        pub kind: EventKind,
        pub job_id: Option<String>,
        pub queue_id: Option<String>,
        pub step: Option<String>,
        /// For a step, its subject.
        pub host: Option<String>,
        /// Of the job, execution, queue or step; for a host, `online`, `offline` or `removed`.
        pub state: Option<String>,
    }

    pub struct Settings {
        /// Ended jobs, their output, queues and cron runs are deleted after this long.
        pub job_retention_s: u32,
        /// Audit entries are deleted after this long. 0 keeps them for ever.
        pub audit_retention_s: u32,
    }

    pub struct Webhook {
        pub id: String,
        /// Scheme and host only, since the rest of a URL is often a secret.
        pub origin: String,
        pub events: BTreeSet<WebhookEvent>,
        /// Signs each delivery. Given once, when the webhook is made.
        pub secret: Option<String>,
        pub created_by: String,
        pub created_at: Timestamp,
    }

    pub struct Delivery {
        pub id: String,
        pub event: WebhookEvent,
        pub state: DeliveryState,
        pub attempts: u32,
        pub last_error: Option<String>,
        pub created_at: Timestamp,
        pub next_attempt_at: Option<Timestamp>,
    }
}

inputs! {
    pub struct SchedulerChange {
        /// True moves its agents, and the lead, to the others. False takes it back into use.
        pub draining: bool,
    }

    pub struct SettingsChange {
        pub job_retention_s: Option<u32>,
        pub audit_retention_s: Option<u32>,
    }

    pub struct NewWebhook {
        pub url: String,
        /// The default is all but `job_ended` and `queue_ended`.
        pub events: Option<BTreeSet<WebhookEvent>>,
    }
}

operations! {
    /// Lists the schedulers that are alive.
    ListSchedulers "schedulers" Get "/schedulers" "scheduler.list" {
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Scheduler>;

    /// Drains a scheduler of a cluster, or takes it back into use.
    UpdateScheduler "updateScheduler" Patch "/schedulers/{id}" "scheduler.update" {
        pub id: String,
        pub input: SchedulerChange,
    } -> Scheduler;

    /// Shows the leader, and the health of the database and ZooKeeper.
    GetCluster "cluster" Get "/cluster" "cluster.read" {} -> Cluster;

    /// Streams changes to the hosts, jobs, output and queues that you can see.
    WatchEvents "events" Get "/events" "event.watch" {
        /// Only this job's events.
        pub job_id: Option<String>,
        /// Only this queue's and its steps'.
        pub queue_id: Option<String>,
        pub kind: Option<EventKind>,
        /// Also `cron`, `config`, `audit` and `cluster`, which otherwise come only if `kind` names one.
        pub hints: Option<bool>,
    } -> Event;

    /// Shows how long jobs and audit entries are kept.
    GetSettings "settings" Get "/settings" "settings.read" {} -> Settings;

    /// Changes how long jobs and audit entries are kept.
    UpdateSettings "updateSettings" Patch "/settings" "settings.update" { pub input: SettingsChange } -> Settings;

    /// Adds a URL to be told of events.
    CreateWebhook "createWebhook" Post "/webhooks" "webhook.create" { pub input: NewWebhook } -> Webhook;

    /// Lists the webhooks.
    ListWebhooks "webhooks" Get "/webhooks" "webhook.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<Webhook>;

    /// Removes a webhook, and what it had yet to deliver.
    RemoveWebhook "removeWebhook" Delete "/webhooks/{id}" "webhook.remove" { pub id: String } -> Webhook;

    /// Lists a webhook's deliveries, newest first.
    ListDeliveries "webhookDeliveries" Get "/webhooks/{id}/deliveries" "webhook.deliveries" {
        pub id: String,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Delivery>;
}
