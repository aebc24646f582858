//! Approval rules, and a second person's decision on the work that they hold.

use drover_model::target::Target;
use std::collections::BTreeSet;

use drover_model::access::{
    ApprovalRule, ApprovalRuleSpec, ListApprovalRules, Permission, RemoveApprovalRule, SetApprovalRule,
    UserKind,
};
use drover_model::jobs::{Approval, ApproveJob, Consent, Job, JobState, RejectJob};
use drover_model::rights::Rule;
use drover_model::{Error, Page, Result, names};
use drover_store::executions::ExecutionRow;
use drover_store::jobs::{JobRow, Owner};

use super::{grants, job_views, jobs};
use crate::app::App;
use crate::audit::describe_job;
use crate::caller::Caller;
use crate::engine::{Control, Request};
use crate::plan::job_fingerprint;

/// `is_covered`: the caller's `approve` permission reaches all of the work.
pub fn require_judge(caller: &Caller, is_covered: bool, approver_groups: &[BTreeSet<String>]) -> Result<()> {
    if !is_covered {
        return Err(Error::forbidden("you may not approve this module, as this user, on all of these hosts"));
    }
    let own_groups = &caller.identity()?.0.user().groups;
    match approver_groups.iter().find(|groups| groups.is_disjoint(own_groups)) {
        Some(groups) => Err(Error::forbidden(format!(
            "the approver must be in one of these groups: {}",
            names::some_of(groups, 10)
        ))),
        None => Ok(()),
    }
}

pub fn require_person(caller: &Caller) -> Result<()> {
    if caller.identity()?.0.user().kind == UserKind::Service {
        return Err(Error::forbidden("this takes a person, not a service account"));
    }
    Ok(())
}

/// `actual` is the fingerprint of the work as it is stored now.
pub fn require_second_person(
    caller: &Caller,
    owner: &Owner,
    asked: &Option<Approval>,
    seen: &Option<Consent>,
    actual: &str,
) -> Result<()> {
    require_person(caller)?;
    if caller.is_user(&owner.user_id) {
        return Err(Error::forbidden("nobody approves their own work"));
    }
    if !caller.identity()?.1.holders.is_disjoint(&owner.holders) {
        return Err(Error::forbidden(
            "one person has held both your credentials and the submitter's; sign in again, with single sign-on or a password that you chose yourself",
        ));
    }
    let mut pinned =
        seen.iter().flat_map(|seen| &seen.fingerprint).chain(asked.iter().map(|asked| &asked.fingerprint));
    if pinned.any(|pinned| pinned != actual) {
        return Err(Error::conflict("the work is not the one that was shown for approval; submit it again"));
    }
    Ok(())
}

/// The waiting job, if the caller is among those who may decide on it.
async fn awaiting(app: &App, caller: &Caller, id: &str) -> Result<(JobRow, Vec<ExecutionRow>)> {
    caller.require_somewhere(Permission::Approve)?;
    let (job, executions) = job_views::whole(app, caller, id).await?;
    require_judge(
        caller,
        jobs::covers(app, caller, Permission::Approve, &job, &executions),
        &job.record.approver_groups,
    )?;
    if job.status.state != JobState::AwaitingApproval {
        return Err(Error::conflict("the job does not await approval"));
    }
    Ok((job, executions))
}

pub async fn approve(app: App, caller: Caller, operation: ApproveJob) -> Result<Job> {
    let wait = job_views::Wait::new(operation.wait)?;
    let (job, executions) = awaiting(&app, &caller, &operation.id).await?;
    let actual = job_fingerprint(&app.keys, &job, &executions);
    require_second_person(&caller, &job.record.owner, &job.status.approval, &operation.input, &actual)?;
    let entry = describe_job(caller.did(&operation), &job, &executions).into();
    let control = Control::Approve { approver: caller.name.clone() };
    app.engine.ask(Request::Control { job_id: operation.id.clone(), control, entry }).await?;
    job_views::after_waiting(&app, &caller, &operation.id, wait, false).await
}

pub async fn reject(app: App, caller: Caller, operation: RejectJob) -> Result<Job> {
    let (job, executions) = awaiting(&app, &caller, &operation.id).await?;
    let entry = describe_job(caller.did(&operation), &job, &executions).into();
    app.engine
        .ask(Request::Control { job_id: operation.id.clone(), control: Control::Reject, entry })
        .await?;
    job_views::view(&app, &caller, &operation.id, false).await
}

pub async fn list_rules(
    app: App,
    caller: Caller,
    ListApprovalRules { cursor, limit }: ListApprovalRules,
) -> Result<Page<ApprovalRule>> {
    grants::require_insight(&caller)?;
    Page::of(app.directory().rules.iter().map(|rule| rule.rule.clone()).collect(), cursor, limit, |rule| {
        rule.name.clone()
    })
}

pub async fn set_rule(app: App, caller: Caller, operation: SetApprovalRule) -> Result<ApprovalRule> {
    caller.require(Permission::ManageAccess)?;
    let ApprovalRuleSpec { hosts, modules, min_hosts, approver_groups } = operation.input.clone();
    names::identifier("a rule's name", &operation.name)?;
    hosts.as_deref().map(Target::typed).transpose()?;
    grants::check_modules(&app.directory(), &modules, false)?;
    approver_groups.iter().flatten().try_for_each(|group| names::group(group))?;
    if min_hosts == Some(0) || approver_groups.as_ref().is_some_and(|groups| groups.is_empty()) {
        return Err(Error::invalid("`min_hosts` must be above zero, and `approver_groups` cannot be empty"));
    }
    let rule = Rule::new(ApprovalRule {
        name: operation.name.clone(),
        hosts,
        modules,
        min_hosts: min_hosts.unwrap_or(1),
        approver_groups,
    })?
    .rule;
    let mut change = app.change_directory().await?;
    change.transaction.put(&rule).await?;
    let before = change.before.rules.iter().map(|known| &known.rule).find(|known| known.name == rule.name);
    let entry = caller.did(&operation).change(before, Some(&rule));
    change.commit(&app, entry).await?;
    Ok(rule)
}

pub async fn remove_rule(app: App, caller: Caller, operation: RemoveApprovalRule) -> Result<ApprovalRule> {
    caller.require(Permission::ManageAccess)?;
    let mut change = app.change_directory().await?;
    let rule: ApprovalRule = change
        .transaction
        .document(&operation.name)
        .await?
        .ok_or_else(|| Error::not_found("there is no such rule"))?;
    change.transaction.delete(&rule).await?;
    change.commit(&app, caller.did(&operation).change(Some(&rule), None)).await?;
    Ok(rule)
}
