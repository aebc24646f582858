//! One job: what it is, and what can be done to it.

use drover_model::jobs::{
    ApproveJob, CancelJob, Consent, ExecutionState, GetJob, Job, JobState, PauseJob, RejectJob, ResumeJob,
    Retry, RetryJob,
};

use super::fields::{described, spec_of};
use super::{output, results, title};
use crate::pages::approvals;
use crate::pages::prelude::*;

pub fn page(id: String) -> View {
    let (id, host) = (StoredValue::new(id), param("host"));
    let whole = load(live::ONCE, move || GetJob { id: id.get_value(), ..GetJob::default() });
    let current = load(live::JOBS.of(&id.get_value()), move || GetJob {
        id: id.get_value(),
        brief: Some(true),
        wait: None,
    });
    let outcomes = results::load(id.get_value());
    whole.once_loaded(move |first| {
        let (spec, module) = (spec_of(&first), first.module.clone());
        let job = Memo::new(move |_| Job {
            params: first.params.clone(),
            executions: None,
            ..(*current.get().unwrap_or(first.clone())).clone()
        });
        let below = move || match host.get() {
            Some(host) => output::of_host(id.get_value(), host, &module, outcomes),
            None => results::groups(id.get_value(), outcomes),
        };
        stack![
            dynamic(move || job.with(top)),
            block(
                "pair",
                parts![
                    panel(padded(parts![results::totals(id.get_value(), outcomes)])),
                    panel(padded(parts![described(&spec)]))
                ]
            ),
            keyed(move || host.get().unwrap_or_default(), below),
        ]
    })
}

fn top(job: &Job) -> View {
    let sources = [
        job.queue_id.as_ref().map(|id| {
            link(
                &address::to(&format!("/queues/{id}"), &[("step", job.step.as_deref().unwrap_or_default())]),
                "its queue",
            )
        }),
        job.cron_id.as_ref().map(|id| link(&format!("/crons/{id}"), "its cron")),
        job.retry_of.as_ref().map(|id| link(&format!("/jobs/{id}"), "the job that it retries")),
        lacks(Permission::Audit)
            .is_none()
            .then(|| link(&address::to("/audit", &[("job_id", &job.id)]), "audit entries")),
    ];
    let sources: Vec<View> = sources.into_iter().flatten().flat_map(|link| parts![" · ", link]).collect();
    let versions =
        (!job.module_versions.is_empty()).then(|| format!(" · version {}", joined(&job.module_versions)));
    stack![
        heading(
            Some(("Jobs", "/jobs")),
            &title(job),
            status::announced("State of the job", job.state.as_str()),
            actions(job)
        ),
        text!["quiet"; &job.owner, " started it ", ago(job.created_at), " · ", time::between(job.created_at, job.ended_at), versions, sources],
        job.note.as_ref().map(|note| text!["notice warn"; screens::sentence(note)]),
        approvals::notice(&job.approval, job.state == JobState::AwaitingApproval, || decisions(job)),
    ]
}

fn decisions(job: &Job) -> Vec<View> {
    let (id, hosts, spec) = (StoredValue::new(job.id.clone()), count(job.total, "host"), spec_of(job));
    let (input, rejection) = (
        Some(Consent { fingerprint: job.approval.clone().map(|approval| approval.fingerprint) }),
        format!("Reject this job on {hosts}?"),
    );
    let approve = asking("Approve", move || {
        let (id, input, spec) = (id.get_value(), input.clone(), spec.clone());
        Dialog::new(&format!("Approve this job on {hosts}?"), "It starts at once.")
            .body(move || described(&spec))
            .submit(&format!("Approve for {hosts}"), move |_| {
                Ok(call(ApproveJob { id: id.clone(), input: input.clone(), wait: None }))
            })
    });
    let reject = asking("Reject", move || {
        let id = id.get_value();
        Dialog::new(&rejection, "It ends cancelled, and nothing runs.")
            .submit("Reject the job", move |_| Ok(call(RejectJob { id: id.clone() })))
            .dangerous()
    });
    parts![
        reject.unless(lacks(Permission::Approve)),
        approve.class("primary").unless(approvals::may_not_approve(&job.owner))
    ]
}

fn actions(job: &Job) -> Vec<View> {
    let (has_ended, open, lost) =
        (job.state.is_final(), job.total - job.counts.ended(), job.counts.of(ExecutionState::Lost));
    let failed = job.counts.ended() - job.counts.of(ExecutionState::Succeeded) - lost;
    let action = |label: &str, make: Box<dyn Fn(String) -> Dialog + Send + Sync>| {
        let id = job.id.clone();
        asking(label, move || make(id.clone())).unless(lacks(Permission::Run))
    };
    let cancel = action(
        "Cancel",
        Box::new(move |id| {
            Dialog::new(
                &format!("Cancel this job on {}?", count(open, "host")),
                "Running commands are ended, and no more are started.",
            )
            .submit("Cancel the job", move |_| Ok(call(CancelJob { id: id.clone(), wait: None })))
            .dangerous()
        }),
    );
    let hold = match job.state {
        JobState::Paused => action(
            "Resume",
            Box::new(move |id| {
                Dialog::new(
                    &format!("Resume this job on {}?", count(open, "host")),
                    "The next batch gets its turn.",
                )
                .submit("Resume the job", move |_| Ok(call(ResumeJob { id: id.clone(), wait: None })))
            }),
        ),
        _ => action(
            "Pause",
            Box::new(|id| {
                Dialog::new("Pause this job?", "Running commands go on, and no more are started.")
                    .submit("Pause the job", move |_| Ok(call(PauseJob { id: id.clone() })))
            }),
        )
        .only_if(job.state == JobState::Running, "The job is not running."),
    };
    let batches = job.batch.as_ref().map_or("all at once".into(), |sizes| format!("in batches of {sizes}"));
    let retry = action(
        "Retry failed",
        Box::new(move |id| {
            let (key, also_lost) = (
                api::fresh_key(),
                Field::check("lost", &format!("Also the {} where it was lost", count(lost, "host")))
                    .hint("It may have run there already."),
            );
            Dialog::new(
                &format!(
                    "Run it again on {}{}?",
                    if lost > 0 { "up to " } else { "" },
                    count(failed + lost, "host")
                ),
                &format!("A new job runs on the hosts where this one did not succeed, {batches}."),
            )
            .fields((lost > 0).then_some(also_lost).into_iter().collect())
            .submit("Retry", move |values| {
                let retry = RetryJob {
                    id: id.clone(),
                    input: Some(Retry { include_lost: Some(values.flag("lost")) }),
                    wait: None,
                    idempotency_key: key.clone(),
                };
                Ok(call_then(retry, |job| address::go(&format!("/jobs/{}", job.id))))
            })
        }),
    );
    let again = address::to("/run", &[("from", &job.id)]);
    parts![
        hold,
        cancel.only_if(!has_ended, "The job has ended."),
        retry
            .only_if(has_ended, "The job has not ended.")
            .only_if(failed + lost > 0, "It succeeded on every host.")
            .only_if(job.queue_id.is_none(), "It is a step; resume its queue."),
        button("Run again", move || address::go(&again)).unless(lacks(Permission::Run)),
    ]
}
