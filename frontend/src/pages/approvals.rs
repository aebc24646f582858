//! The inbox of work that waits for a person. Each is decided on its own page, where all of it can be seen.

use drover_model::crons::{Cron, CronState, ListCrons};
use drover_model::jobs::{Approval, Job, JobState, ListJobs};
use drover_model::queues::{ListQueues, Queue, QueueState};
use drover_model::{Page, Timestamp};

use super::{jobs, queues};
use crate::pages::prelude::*;

#[derive(Clone, Copy)]
pub struct Inbox {
    /// Those that await approval, and those that are paused.
    jobs: [Remote<Page<Job>>; 2],
    queues: [Remote<Page<Queue>>; 3],
    crons: Remote<Page<Cron>>,
}

struct Item {
    kind: &'static str,
    title: String,
    href: String,
    state: &'static str,
    owner: String,
    why: Option<String>,
    since: Timestamp,
}

impl Inbox {
    pub fn load() -> Self {
        Self {
            jobs: [JobState::AwaitingApproval, JobState::Paused].map(|state| {
                load(live::JOBS, move || ListJobs { state: Some(state), ..ListJobs::default() })
            }),
            queues: [QueueState::AwaitingApproval, QueueState::Paused, QueueState::Running].map(|state| {
                let waiting = Some(state == QueueState::Running);
                load(live::QUEUES, move || ListQueues {
                    state: Some(state),
                    waiting,
                    ..ListQueues::default()
                })
            }),
            crons: load(live::CRONS, || ListCrons {
                state: Some(CronState::AwaitingApproval),
                ..ListCrons::default()
            }),
        }
    }

    /// Oldest first, with whether there are more. `None` until all have been read.
    fn items(self) -> Option<(Vec<Item>, bool)> {
        let (mut items, crons) = (Vec::new(), self.crons.get()?);
        let mut has_more = crons.next.is_some();
        for jobs in self.jobs {
            let jobs = jobs.get()?;
            has_more |= jobs.next.is_some();
            items.extend(jobs.items.iter().filter(|job| job.queue_id.is_none()).map(|job| Item {
                kind: "Job",
                title: format!("{} on {}", jobs::title(job), count(job.total, "host")),
                href: format!("/jobs/{}", job.id),
                state: job.state.as_str(),
                owner: job.owner.clone(),
                why: job.note.clone().or(job.reason.clone()),
                since: job.created_at,
            }));
        }
        for queues in self.queues {
            let queues = queues.get()?;
            has_more |= queues.next.is_some();
            items.extend(queues.items.iter().map(|queue| Item {
                kind: "Queue",
                title: queues::title(queue),
                href: format!("/queues/{}", queue.id),
                state: if queue.state == QueueState::Running { "waiting" } else { queue.state.as_str() },
                owner: queue.owner.clone(),
                why: queue.note.clone().or(queue.reason.clone()),
                since: queue.created_at,
            }));
        }
        items.extend(crons.items.iter().map(|cron| Item {
            kind: "Cron",
            title: cron.name.clone(),
            href: format!("/crons/{}", cron.id),
            state: cron.state.as_str(),
            owner: cron.owner.clone(),
            why: cron.job.as_ref().and_then(|job| job.reason.clone()),
            since: cron.updated_at,
        }));
        items.sort_by_key(|item| item.since);
        Some((items, has_more))
    }

    pub fn size(self) -> Option<(usize, bool)> {
        self.items().map(|(items, has_more)| (items.len(), has_more))
    }
}

pub fn page() -> View {
    let inbox = Inbox::load();
    let body = inbox.crons.show(move |_| match inbox.items() {
        None => screens::loading(),
        Some((items, _)) if items.is_empty() => empty(
            "Nothing waits for a person",
            "Work that an approval rule holds, that has paused, or that has a step to confirm, is listed here.",
            link_button("button", "/access?tab=approval-rules", "See the approval rules"),
        ),
        Some((items, has_more)) => {
            let row = |item: Item| {
                parts![
                    link(&item.href, item.title),
                    item.kind,
                    status(item.state),
                    item.owner,
                    item.why.map(quiet),
                    ago(item.since)
                ]
            };
            let more = has_more.then(
                || text!["log-note"; "There are more. The lists of jobs, queues and crons filter by state."],
            );
            parts![
                table(
                    &["Work", "Kind", "State", "Asked by", "Why", "Since"],
                    items.into_iter().map(row).collect()
                ),
                more
            ]
            .view()
        }
    });
    stack![heading(None, "Approvals", "", Vec::new()), panel(body)]
}

pub fn may_not_approve(owner: &str) -> Option<String> {
    lacks(Permission::Approve)
        .or((session::me().user.name == owner).then(|| "Nobody approves their own work.".into()))
}

/// For the top of a job's, a queue's or a cron's page.
pub fn notice(
    approval: &Option<Approval>,
    is_awaited: bool,
    decisions: impl FnOnce() -> Vec<View>,
) -> Option<View> {
    let Approval { rules, approver, approved_at, .. } = approval.as_ref()?;
    if is_awaited {
        return Some(block(
            "notice warn row",
            parts![
                span("grow", format!("A second person must approve this, under {}.", joined(rules))),
                decisions()
            ],
        ));
    }
    Some(
        text!["quiet"; format!("Approved by {} ", approver.as_ref()?), approved_at.map(ago), format!(", under {}.", joined(rules))],
    )
}
