//! Starting jobs and steering them.

use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::batch::Rollout;
use drover_model::jobs::{
    Approval, CancelJob, CreateJob, ExecutionState, Job, JobSpec, JobState, PauseJob, Preview, PreviewJob,
    ResumeJob, RetryJob,
};
use drover_model::rights::Work;
use drover_model::{Error, Result, names};
use drover_store::executions::{ExecutionFilter, ExecutionRow, ExecutionStatus};
use drover_store::jobs::{JobRecord, JobRow, JobStatus};
use serde_json::json;

use super::{approvals, job_views};
use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::engine::{Control, Request, Submission};
use crate::fleet::Host;
use crate::keys::sha256;
use crate::{new_id, now};

const MAX_KEY_BYTES: usize = 256;

/// A job that has passed every check, and is not yet recorded.
struct Plan {
    spec: JobSpec,
    executions: Vec<ExecutionRow>,
    preview: Preview,
    approver_groups: Vec<std::collections::BTreeSet<String>>,
}

fn plan(app: &App, caller: &Caller, spec: JobSpec, hosts: Vec<&Host>) -> Result<Plan> {
    let total = hosts.len() as u32;
    let rollout = Rollout::new(spec.batch.as_deref(), spec.max_failures.as_deref(), total)?;
    let (mut executions, mut denied) = (Vec::new(), Vec::new());
    for (host, position) in hosts.iter().zip(0..) {
        let may_run_as = |run_as| {
            caller.rights.may(Permission::Run, Work { host: host.candidate(), module: &spec.module, run_as })
        };
        // Who the agent is, is only its own word. So where a grant depends on that, the user goes into
        // the instruction, and the agent runs as that user or not at all.
        let own_user = host.contact.facts.get("user").map_or("root", String::as_str);
        let user = spec.run_as.as_deref().or((!may_run_as(None)).then_some(own_user));
        if !may_run_as(user) {
            denied.push(format!("{} as {}", host.record.name, user.unwrap_or(own_user)));
        }
        let status = ExecutionStatus { user: user.map(Into::into), ..ExecutionStatus::default() };
        executions.push(ExecutionRow {
            position,
            host_id: host.record.id.clone(),
            host: host.record.name.clone(),
            status,
            ..Default::default()
        });
    }
    if !denied.is_empty() {
        return Err(Error::forbidden(format!(
            "you may not run `{}` on {}; nothing was run",
            spec.module,
            names::some_of(denied, 5)
        )));
    }
    let directory = app.directory();
    let rules: Vec<_> = directory
        .rules
        .iter()
        .filter(|rule| rule.holds(&spec.module, hosts.iter().map(|host| host.candidate())))
        .collect();
    let preview = Preview {
        total,
        hosts: hosts.iter().map(|host| host.record.name.clone()).collect(),
        offline: hosts
            .iter()
            .filter(|host| host.link.is_none())
            .map(|host| host.record.name.clone())
            .collect(),
        batches: rollout.sizes(),
        approval_rules: rules.iter().map(|rule| rule.rule.name.clone()).collect(),
    };
    Ok(Plan {
        spec,
        executions,
        preview,
        approver_groups: rules.iter().filter_map(|rule| rule.rule.approver_groups.clone()).collect(),
    })
}

fn plan_target(app: &App, caller: &Caller, spec: JobSpec) -> Result<Plan> {
    caller.require_somewhere(Permission::Run)?;
    spec.validate()?;
    let fleet = app.fleet.read();
    let hosts = fleet.resolve(&caller.rights, &spec.target)?;
    plan(app, caller, spec, hosts)
}

pub async fn preview(app: App, caller: Caller, PreviewJob { input }: PreviewJob) -> Result<Preview> {
    Ok(plan_target(&app, &caller, input)?.preview)
}

pub async fn create(app: App, caller: Caller, operation: CreateJob) -> Result<Job> {
    let entry = caller.did(&operation);
    let CreateJob { input, wait, idempotency_key } = operation;
    let once = Once::new(&caller, idempotency_key, &input)?;
    start(&app, &caller, once, wait, entry, None, async { plan_target(&app, &caller, input) }).await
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
        let is_wanted = |row: &&ExecutionRow| {
            row.state != ExecutionState::Succeeded && (includes_lost || row.state != ExecutionState::Lost)
        };
        let fleet = app.fleet.read();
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
        plan(
            &app,
            &caller,
            JobSpec { target, reason, params: Some((*job.params).clone()), ..job.record.spec.clone() },
            hosts,
        )
    };
    let once = Once::new(&caller, idempotency_key, &(&id, includes_lost))?;
    start(&app, &caller, once, wait, entry, Some(id.clone()), planning).await
}

/// An idempotency key, which is its owner's alone, and a digest of the request that it came with.
struct Once {
    key: String,
    request_sha256: String,
}

impl Once {
    fn new(caller: &Caller, key: Option<String>, request: &impl serde::Serialize) -> Result<Option<Self>> {
        let Some(key) = key else { return Ok(None) };
        if key.is_empty() || key.len() > MAX_KEY_BYTES || key.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "an idempotency key has from 1 to {MAX_KEY_BYTES} printable characters"
            )));
        }
        Ok(Some(Self {
            key: format!("{} {key}", caller.identity()?.1.user_id),
            request_sha256: sha256(json!(request).to_string()),
        }))
    }
}

async fn start(
    app: &App,
    caller: &Caller,
    once: Option<Once>,
    wait: Option<u32>,
    entry: Entry,
    retry_of: Option<String>,
    planning: impl Future<Output = Result<Plan>>,
) -> Result<Job> {
    let wait = job_views::Wait::new(wait)?;
    let mut turn = None;
    if let Some(Once { key, request_sha256 }) = &once {
        turn = Some(app.guards.hold_key(key).await);
        let earlier = app.store.read().await?.job_by_key(key).await?;
        if let Some(earlier) = earlier {
            drop(turn);
            if earlier.record.request_sha256.as_ref() != Some(request_sha256) {
                return Err(Error::conflict("this idempotency key was used for a different request"));
            }
            return job_views::after_waiting(app, caller, &earlier.record.id, wait, false).await;
        }
    }
    let Plan { mut spec, mut executions, preview, approver_groups } = planning.await?;
    spec.reason = spec.reason.or(caller.origin.reason.clone());
    let (id, summary, params) = (new_id(), spec.summary(), Arc::new(spec.params.take().unwrap_or_default()));
    executions.iter_mut().for_each(|execution| execution.job_id.clone_from(&id));
    let (idempotency_key, request_sha256) = once.map(|once| (once.key, once.request_sha256)).unzip();
    let owner = caller.as_owner()?;
    let record = JobRecord {
        id: id.clone(),
        spec,
        summary,
        owner,
        created_at: now(),
        retry_of,
        idempotency_key,
        request_sha256,
        approver_groups,
    };
    let status = JobStatus {
        counts: executions.iter().map(|execution| execution.state).collect(),
        ..JobStatus::default()
    };
    let mut job = JobRow { record: record.into(), status, params };
    if !preview.approval_rules.is_empty() {
        let approval = Approval {
            rules: preview.approval_rules,
            fingerprint: approvals::fingerprint(&job, &executions),
            ..Approval::default()
        };
        (job.status.state, job.status.approval) = (JobState::AwaitingApproval, Some(approval));
    }
    let entry = describe(entry.reason(job.record.spec.reason.clone()), &job, &executions);

    let ending = app.events.ending_of(&id);
    app.engine.ask(Request::Submit(Submission { job, executions, entry }.into())).await?;
    drop(turn);
    let shown = job_views::at_end(app, caller, &id, wait, ending, false).await;
    shown.map_err(|error| job_views::after_start("job", &id, error))
}

/// Puts all that the job will do into the entry.
pub fn describe(entry: Entry, job: &JobRow, executions: &[ExecutionRow]) -> Entry {
    let mut details = json!(job.record.spec);
    details["params"] = json!(job.params);
    details["hosts"] = executions.iter().map(|execution| execution.host.as_str()).collect();
    (details["approval"], details["retry_of_id"]) = (json!(job.status.approval), json!(job.record.retry_of));
    details["owner"] = json!(job.record.owner.name);
    details.as_object_mut().expect("a struct").retain(|name, value| !value.is_null() && name != "reason");
    let entry = entry.job(&job.record.id).details(details);
    if let [only] = executions { entry.host(&only.host) } else { entry }
}

/// Whether the caller has this permission for every one of the executions.
pub fn covers(
    app: &App,
    caller: &Caller,
    permission: Permission,
    job: &JobRow,
    executions: &[ExecutionRow],
) -> bool {
    let fleet = app.fleet.read();
    executions.iter().all(|execution| {
        fleet.by_id.get(&execution.host_id).is_some_and(|host| {
            // Where no user was pinned, the command runs as the agent's own, which is root at the most.
            let run_as = execution.status.user.as_deref().or(Some("root"));
            caller
                .rights
                .may(permission, Work { host: host.candidate(), module: &job.record.spec.module, run_as })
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
    let wait = job_views::Wait::new(wait)?;
    let job = job_views::find(app, caller, id).await?;
    let executions = app.store.read().await?.executions(id, ExecutionFilter::default()).await?;
    let is_owner_stopping = caller.is_user(&job.record.owner.user_id)
        && caller.rights.scope.is_none()
        && !matches!(control, Control::Resume);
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
