//! Schedulers, events, retention and webhooks.

use clap::Subcommand;
use drover_model::overview::{ActivityHour, GetActivity};
use drover_model::system::{
    Cluster, CreateWebhook, EventKind, GetCluster, GetSettings, ListDeliveries, ListSchedulers, ListWebhooks,
    NewWebhook, RemoveWebhook, SchedulerChange, Settings, SettingsChange, UpdateScheduler, UpdateSettings,
    WatchEvents, WebhookEvent,
};

use super::seconds;
use crate::client::Client;
use crate::{Outcome, print};

#[derive(Subcommand)]
pub enum Command {
    /// List the schedulers
    Schedulers,
    /// Show the leader, and the health of the database and ZooKeeper. Exits with 1 if any is amiss
    Cluster,
    /// Move a scheduler's agents, and the lead, to the others
    Drain {
        /// Its id or advertised address
        scheduler: String,
        /// Take it back into use
        #[arg(long)]
        undo: bool,
    },
    /// Count the jobs of each of the last 24 hours
    Activity,
    /// Print changes as they happen
    Events {
        #[arg(long = "job", value_name = "ID")]
        job_id: Option<String>,
        #[arg(long = "queue", value_name = "ID")]
        queue_id: Option<String>,
        /// host, job, execution, output, queue or step; or cron, config, audit or cluster
        #[arg(long)]
        kind: Option<EventKind>,
    },
    /// Show or change how long records are kept
    Retention {
        /// For ended jobs and their output
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        jobs: Option<u32>,
        /// For audit entries; 0 keeps them for ever
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        audit: Option<u32>,
    },
    /// Manage the URLs that are told of events
    #[command(subcommand)]
    Webhook(WebhookCommand),
}

#[derive(Subcommand)]
pub enum WebhookCommand {
    /// Add a webhook, and print the secret that signs its deliveries
    Add {
        url: String,
        /// Of job_ended, job_failed, queue_ended, queue_failed, cron_failing, cron_overdue, host_offline and approval_waiting [default: all but the two that are _ended]
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        events: Option<Vec<WebhookEvent>>,
    },
    /// List webhooks
    List,
    /// Show a webhook's latest deliveries
    Deliveries {
        id: String,
        #[arg(long, default_value = "20")]
        limit: u32,
    },
    /// Remove a webhook
    Rm { id: String },
}

fn describe_cluster(cluster: &Cluster) -> String {
    let parts = [&cluster.database].into_iter().chain(&cluster.zookeeper);
    let health = parts.map(|part| (part.name.as_str(), part.problem.clone().unwrap_or("ok".into())));
    let leader = ("leader", cluster.leader_id.clone().unwrap_or("none".into()));
    let troubles = [
        ("silent schedulers", print::joined(&cluster.silent)),
        ("mismatched hosts", print::joined(cluster.mismatched_hosts)),
    ];
    print::fields([leader].into_iter().chain(health).chain(troubles))
}

fn describe_retention(settings: &Settings) -> String {
    let audit = Some(settings.audit_retention_s)
        .filter(|seconds| *seconds > 0)
        .map_or("for ever".into(), print::duration);
    print::fields([("jobs and output", print::duration(settings.job_retention_s)), ("audit entries", audit)])
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Schedulers => {
                let schedulers = client.all(|cursor, limit| ListSchedulers { cursor, limit })?;
                client.show_table(
                    &schedulers,
                    ["id", "leader", "ready", "agents", "version", "address", "url", "runtimes", ""],
                    |scheduler| {
                        [
                            scheduler.id.clone(),
                            scheduler.leader.to_string(),
                            scheduler.ready.to_string(),
                            scheduler.agents.to_string(),
                            scheduler.version.clone(),
                            scheduler.address.clone(),
                            scheduler.url.clone(),
                            print::joined(&scheduler.runtimes),
                            print::joined(&scheduler.problem),
                        ]
                    },
                )
            }
            Self::Cluster => {
                let cluster = client.call(&GetCluster {})?;
                let is_sound = cluster.leader_id.is_some()
                    && cluster.zookeeper.iter().chain([&cluster.database]).all(|part| part.ok);
                client.show(&cluster, describe_cluster).map(|_| is_sound)
            }
            Self::Drain { scheduler, undo } => client.call_and_show(
                UpdateScheduler { id: scheduler, input: SchedulerChange { draining: !undo } },
                |scheduler| format!("{} is {}", scheduler.address, if undo { "in use" } else { "draining" }),
            ),
            Self::Activity => client.call_and_show(GetActivity {}, |activity| {
                let row = |hour: &ActivityHour| {
                    let [succeeded, failed, cancelled, open] =
                        [hour.succeeded, hour.failed, hour.cancelled, hour.open]
                            .map(|count| count.to_string());
                    [print::time(hour.start), succeeded, failed, cancelled, open]
                };
                print::table(
                    ["hour", "succeeded", "failed", "cancelled", "open"],
                    activity.hours.iter().map(row),
                )
            }),
            Self::Events { job_id, queue_id, kind } => {
                let listened = client.listen(&WatchEvents { job_id, queue_id, kind, hints: None }, |event| {
                    let words = [
                        Some(event.kind.to_string()),
                        event.job_id.clone(),
                        event.queue_id.clone(),
                        event.step.clone(),
                        event.host.clone(),
                        event.state.clone(),
                    ];
                    print::line(&if client.is_json {
                        serde_json::json!(event).to_string()
                    } else {
                        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
                    });
                    true
                });
                listened.map(|()| true)
            }
            Self::Retention { jobs: None, audit: None } => {
                client.call_and_show(GetSettings {}, describe_retention)
            }
            Self::Retention { jobs, audit } => client.call_and_show(
                UpdateSettings { input: SettingsChange { job_retention_s: jobs, audit_retention_s: audit } },
                describe_retention,
            ),
            Self::Webhook(command) => command.run(client),
        }
    }
}

impl WebhookCommand {
    fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Add { url, events } => {
                let input = NewWebhook { url, events: events.map(FromIterator::from_iter) };
                client.call_and_show(CreateWebhook { input }, |webhook| print::joined(&webhook.secret))
            }
            Self::List => client.show_table(
                &client.all(|cursor, limit| ListWebhooks { cursor, limit })?,
                ["id", "origin", "events"],
                |webhook| [webhook.id.clone(), webhook.origin.clone(), print::joined(&webhook.events)],
            ),
            Self::Deliveries { id, limit } => {
                let deliveries = client.call(&ListDeliveries { id, cursor: None, limit: Some(limit) })?;
                client.show_table(
                    &deliveries,
                    ["at", "event", "state", "attempts", "last error"],
                    |delivery| {
                        let (event, state) = (delivery.event.to_string(), delivery.state.to_string());
                        [
                            print::time(delivery.created_at),
                            event,
                            state,
                            delivery.attempts.to_string(),
                            print::joined(&delivery.last_error),
                        ]
                    },
                )
            }
            Self::Rm { id } => client.call_and_show(RemoveWebhook { id }, |webhook| {
                format!("Removed the webhook at {}", webhook.origin)
            }),
        }
    }
}
