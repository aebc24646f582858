//! Starting jobs and steering them.

use drover_model::access::Permission;
use drover_model::batch::Rollout;
use drover_model::jobs::{
    CancelJob, CreateJob, ExecutionState, Job, JobSpec, PauseJob, Preview, PreviewJob, ResumeJob, RetryJob,
};
use drover_model::rights::Work;
use drover_model::{Error, Result};
use drover_store::executions::{ExecutionFilter, ExecutionRow};
use drover_store::jobs::{JobRecord, JobRow};

use serde_json::json;

use super::job_views::{self, Wait};
use super::{files, once};
use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::engine::{Control, Request};
use crate::fleet::Host;
use crate::new_id;
use crate::plan::JobPlan;

pub fn plan(app: &App, caller: &Caller, spec: JobSpec) -> Result<JobPlan> {
    caller.require_somewhere(Permission::Run)?;
    let plan = app.plan(&caller.rights, |planner| planner.job(spec))?;
    files::require_own(app, caller, &plan.spec.module, &plan.spec.params).map(|()| plan)
}

pub async fn preview(app: App, caller: Caller, PreviewJob { input }: PreviewJob) -> Result<Preview> {
    let JobPlan { spec, executions, clearance } = plan(&app, &caller, input)?;
    let (total, offline) =
        (executions.len() as u32, executions.iter().filter(|one| app.fleet.link(&one.host_id).is_none()));
    Ok(Preview {
        total,
        hosts: executions.iter().map(|one| one.host.clone()).collect(),
        offline: offline.map(|one| one.host.clone()).collect(),
        batches: Rollout::new(spec.batch.as_deref(), spec.max_failures.as_deref(), total)?.sizes(),
        approval_rules: clearance.approval.unwrap_or_default().rules,
    })
}

pub async fn create(app: App, caller: Caller, operation: CreateJob) -> Result<Job> {
    let entry = caller.did(&operation);
    let CreateJob { input, wait, idempotency_key } = operation;
    let record = JobRecord { once: once::new(&caller, idempotency_key, &input)?, ..JobRecord::default() };
    start(&app, &caller, record, wait, entry, async { plan(&app, &caller, input) }).await
}

pub async fn retry(app: App, caller: Caller, operation: RetryJob) -> Result<Job> {
    caller.require_somewhere(Permission::Run)?;
    let entry = caller.did(&operation);
    let RetryJob { id, input, wait, idempotency_key } = operation;
    let includes_lost = input.and_then(|input| input.include_lost).unwrap_or_default();
    let planning = async {
        let (job, executions) = job_views::whole(&app, &caller, &id).await?;
        if !job.status.state.is_final() {
            return Err(Error::conflict("the job has not ended"));
        }
        if let Some(link) = &job.record.step {
            return Err(Error::conflict(format!(
                "the job is a step of the queue {}; resume that",
                link.queue_id
            )));
        }
        files::require_own(&app, &caller, &job.record.spec.module, &Some((*job.params).clone()))?;
        let is_wanted = |row: &&ExecutionRow| {
            row.state != ExecutionState::Succeeded && (includes_lost || row.state != ExecutionState::Lost)
        };
        let (fleet, directory) = (app.fleet.read(), app.directory());
        let hosts: Vec<&Host> =
            executions.iter().filter(is_wanted).filter_map(|row| fleet.by_id.get(&row.host_id)).collect();
        if hosts.is_empty() {
            return Err(Error::conflict(match job.status.counts.of(ExecutionState::Lost) {
                0 => "there is nothing to retry",
                _ => {
                    "only lost executions are left, and those may have run; to run them again, say `include_lost` (--include-lost)"
                }
            }));
        }
        let target = hosts.iter().map(|host| &*host.record.name).collect::<Vec<_>>().join(",");
        let reason = caller.origin.reason.clone().or(job.record.spec.reason.clone());
        let spec = JobSpec { target, reason, params: Some((*job.params).clone()), ..job.record.spec.clone() };
        crate::plan::Planner { hosts: &fleet, directory: &directory, rights: &caller.rights }
            .job_on(spec, None, &hosts)
    };
    let once = once::new(&caller, idempotency_key, &(&id, includes_lost))?;
    start(
        &app,
        &caller,
        JobRecord { once, retry_of: Some(id.clone()), ..JobRecord::default() },
        wait,
        entry,
        planning,
    )
    .await
}

/// `record` says where the job comes from.
pub async fn start(
    app: &App,
    caller: &Caller,
    record: JobRecord,
    wait: Option<u32>,
    entry: Entry,
    planning: impl Future<Output = Result<JobPlan>>,
) -> Result<Job> {
    let (wait, turn) = (Wait::new(wait)?, once::take_turn(app, &record.once).await);
    if let Some(once) = &record.once {
        let earlier = app.store.read().await?.job_by_key(&once.key).await?;
        if let Some(earlier) = earlier {
            drop(turn);
            once::require_same(once, &earlier.record.once)?;
            return job_views::after_waiting(app, caller, &earlier.record.id, wait, false).await;
        }
    }
    let (id, mut plan) = (new_id(), planning.await?);
    plan.spec.reason = plan.spec.reason.or(caller.origin.reason.clone());
    let submission = plan.into_submission(
        &app.keys,
        JobRecord { id: id.clone(), owner: caller.as_owner()?, ..record },
        entry,
    );
    let ending = app.events.ending_of(&id);
    app.engine.ask(Request::Submit(submission.into())).await?;
    drop(turn);
    let shown = job_views::at_end(app, caller, &id, wait, ending, false).await;
    shown.map_err(|error| job_views::after_start("job", &id, error))
}

/// Whether the caller has this permission for every one of the executions.
pub fn covers(
    app: &App,
    caller: &Caller,
    permission: Permission,
    job: &JobRow,
    executions: &[ExecutionRow],
) -> bool {
    let (fleet, secrets) = (app.fleet.read(), job.record.spec.secret_names());
    executions.iter().all(|execution| {
        fleet.by_id.get(&execution.host_id).is_some_and(|host| {
            // Where no user was pinned, the command runs as the agent's own, which is root at the most.
            let run_as = execution.status.user.as_deref().or(Some("root"));
            caller.rights.may(
                permission,
                Work { host: host.candidate(), kind: job.record.kind(), run_as, secrets: &secrets },
            )
        })
    })
}

/// For those who could have started the job. Its owner may also stop it, whatever rights they have left.
async fn steer(
    app: &App,
    caller: &Caller,
    id: &str,
    control: Control,
    entry: Entry,
    wait: Option<u32>,
) -> Result<Job> {
    caller.require_somewhere(Permission::Run)?;
    let wait = Wait::new(wait)?;
    let job = job_views::find(app, caller, id).await?;
    let executions = app.store.read().await?.executions(id, ExecutionFilter::default()).await?;
    let is_owner_stopping = caller.is_whole(&job.record.owner) && !matches!(control, Control::Resume);
    if !is_owner_stopping && !covers(app, caller, Permission::Run, &job, &executions) {
        return Err(Error::forbidden("you may not run this job on all of its hosts"));
    }
    let entry =
        entry.job(id).details(json!({"owner": job.record.owner.name, "before": {"state": job.status.state}}));
    app.engine.ask(Request::Control { job_id: id.into(), control, entry: entry.into() }).await?;
    job_views::after_waiting(app, caller, id, wait, false).await
}

pub async fn cancel(app: App, caller: Caller, operation: CancelJob) -> Result<Job> {
    steer(&app, &caller, &operation.id, Control::Cancel, caller.did(&operation), operation.wait).await
}

pub async fn pause(app: App, caller: Caller, operation: PauseJob) -> Result<Job> {
    steer(&app, &caller, &operation.id, Control::Pause, caller.did(&operation), None).await
}

pub async fn resume(app: App, caller: Caller, operation: ResumeJob) -> Result<Job> {
    steer(&app, &caller, &operation.id, Control::Resume, caller.did(&operation), operation.wait).await
}
