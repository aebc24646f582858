//! From a request to work that has passed every check. People, queues and crons all start work through here.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::batch::Rollout;
use drover_model::jobs::{Approval, BUILT_IN, JobSpec, JobState, SHELL, UPDATE};
use drover_model::queues::{QueueState, StepSpec, StepTarget};
use drover_model::releases::DEFAULT_BATCH;
use drover_model::rights::{Kind, Rights, Rule, Work};
use drover_model::target::Candidate;
use drover_model::{Error, Result, names};
use drover_store::clearance::{Clearance, Reach};
use drover_store::executions::{ExecutionRow, ExecutionStatus};
use drover_store::jobs::{JobRecord, JobRow, JobStatus, Owner, Params};
use drover_store::queues::{QueueRecord, QueueRow, QueueStatus};
use serde_json::json;

use crate::audit::{Entry, describe_job};
use crate::definitions::Source;
use crate::directory::Directory;
use crate::fleet::{Host, Hosts};
use crate::keys::Keys;
use crate::{new_id, now};

/// Steps times subjects.
const MAX_SLOTS: usize = 200_000;

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub hosts: &'a Hosts,
    pub directory: &'a Directory,
    pub rights: &'a Rights,
}

pub struct JobPlan {
    pub spec: JobSpec,
    pub executions: Vec<ExecutionRow>,
    pub clearance: Clearance,
}

/// A job, ready to be recorded.
pub struct Submission {
    pub job: JobRow,
    pub executions: Vec<ExecutionRow>,
    pub entry: Entry,
}

impl Planner<'_> {
    /// The user to put in the instruction. If the work is not allowed, the error is the host and the user.
    pub fn user_on(self, host: &Host, kind: Kind, reach: &Reach) -> Result<Option<String>, String> {
        let may_run_as = |run_as| {
            self.rights
                .may(Permission::Run, Work { host: host.candidate(), kind, run_as, secrets: &reach.secrets })
        };
        // Who the agent is, is only its own word. So where a grant depends on that, the user goes into
        // the instruction, and the agent runs as that user or not at all.
        let own_user = host.contact.facts.get("user").map_or("root", String::as_str);
        let user = reach.run_as.as_deref().or((!may_run_as(None)).then_some(own_user));
        if may_run_as(user) {
            Ok(user.map(Into::into))
        } else {
            Err(format!("{} as {}", host.record.name, user.unwrap_or(own_user)))
        }
    }

    fn users(self, hosts: &[&Host], granted_as: Option<&str>, reach: &Reach) -> Result<Vec<Option<String>>> {
        let users = || {
            hosts
                .iter()
                .map(|host| self.user_on(host, Kind { module: &reach.module, queue: granted_as }, reach))
        };
        users().collect::<Result<_, _>>().map_err(|_| {
            let denied = names::some_of(users().filter_map(Result::err), 5);
            let with = if reach.secrets.is_empty() {
                String::new()
            } else {
                format!(" with the secret {}", names::some_of(&reach.secrets, 5))
            };
            Error::forbidden(format!("you may not run `{}`{with} on {denied}; nothing was run", reach.module))
        })
    }

    /// Checks the job on these hosts, and adds it to `clearance`. Returns each host's user and version.
    fn admit(
        self,
        job: &JobSpec,
        hosts: &[&Host],
        clearance: &mut Clearance,
    ) -> Result<Vec<ExecutionStatus>> {
        let script =
            job.params.as_ref().and_then(|params| params.get("script")).filter(|_| job.module == SHELL);
        script.map(|script| names::line_ends("the script", script)).transpose()?;
        let stock = &self.directory.stock;
        let users = self.users(hosts, clearance.granted_as.as_deref(), &Reach::new(job, None, []))?;
        let (mut by_version, mut statuses) = (BTreeMap::<Option<String>, Vec<&String>>::new(), Vec::new());
        for (host, user) in hosts.iter().zip(users) {
            stock.secrets_on(job, host)?;
            let module_version =
                stock.version_on(&job.module, host)?.map(|version| version.manifest.version.clone());
            by_version.entry(module_version.clone()).or_default().push(&host.record.id);
            statuses.push(ExecutionStatus { user, module_version, ..ExecutionStatus::default() });
        }
        for (version, host_ids) in by_version {
            clearance.extend(Reach::new(job, version, host_ids));
        }
        Ok(statuses)
    }

    /// Against each version that the hosts would run.
    fn check_params(self, job: &JobSpec, hosts: &[&Host]) -> Result<()> {
        let (stock, mut checked) = (&self.directory.stock, HashSet::new());
        if let Some(version) =
            job.params.as_ref().and_then(|params| params.get("version")).filter(|_| job.module == UPDATE)
        {
            return crate::updates::check_rollout(&stock.shelf, version, hosts);
        }
        for host in hosts {
            match stock.version_on(&job.module, host)? {
                Some(version) if checked.insert(&version.digest) => {
                    _ = version.manifest.fill(&job.params.clone().unwrap_or_default())?
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }

    /// A published module gets those of the queue's values that it has parameters for.
    pub fn job_of_step(self, step: &StepSpec, target: String, values: &Params) -> Result<JobSpec> {
        let mut job = step.job(target, values)?;
        if let Some(module) = self.directory.stock.modules.get(&job.module) {
            let is_declared = |name: &String| {
                module.in_use().any(|version| {
                    version.manifest.params.as_ref().is_some_and(|params| params.contains_key(name))
                })
            };
            for (name, value) in values.iter().filter(|(name, _)| is_declared(name)) {
                job.params.get_or_insert_default().entry(name.clone()).or_insert(value.clone());
            }
        }
        Ok(job)
    }

    /// A rule counts all the hosts of a queue together, or many small steps would be a way round it.
    pub fn rules_over(&self, clearance: &Clearance) -> Vec<&Rule> {
        let holds = |rule: &&Rule| {
            let covered = clearance.reach.iter().flat_map(|reach| {
                let is_covered = |id: &&String| {
                    self.hosts.by_id.get(*id).is_some_and(|host| rule.covers(&reach.module, host.candidate()))
                };
                reach.host_ids.iter().filter(is_covered)
            });
            covered.collect::<HashSet<_>>().len() >= rule.rule.min_hosts as usize
        };
        self.directory.rules.iter().filter(holds).collect()
    }

    fn ask_approval(self, clearance: &mut Clearance) {
        let rules = self.rules_over(clearance);
        let names = rules.iter().map(|rule| rule.rule.name.clone()).collect();
        clearance.approver_groups =
            rules.iter().filter_map(|rule| rule.rule.approver_groups.clone()).collect();
        clearance.approval = (!rules.is_empty()).then(|| Approval { rules: names, ..Approval::default() });
    }

    pub fn job(self, spec: JobSpec) -> Result<JobPlan> {
        spec.validate()?;
        let hosts = self.hosts.resolve(self.rights, &spec.target)?;
        self.job_on(spec, None, &hosts)
    }

    pub fn job_on(self, mut spec: JobSpec, granted_as: Option<&str>, hosts: &[&Host]) -> Result<JobPlan> {
        if spec.module == UPDATE {
            spec.batch.get_or_insert(DEFAULT_BATCH.into());
        }
        Rollout::new(spec.batch.as_deref(), spec.max_failures.as_deref(), hosts.len() as u32)?;
        let mut clearance = Clearance { granted_as: granted_as.map(Into::into), ..Clearance::default() };
        let statuses = self.admit(&spec, hosts, &mut clearance)?;
        self.check_params(&spec, hosts)?;
        let executions = hosts
            .iter()
            .zip(statuses)
            .zip(0..)
            .map(|((host, status), position)| execution_on(host, status, position));
        self.ask_approval(&mut clearance);
        Ok(JobPlan { executions: executions.collect(), spec, clearance })
    }

    /// The caller fills in the rest of the record, and then seals the queue.
    pub fn queue(self, source: Source, owner: Owner) -> Result<QueueRow> {
        let Source { spec, definition, granted_as, values, reason } = source;
        let subjects =
            spec.for_each.as_ref().map(|each| self.hosts.resolve(self.rights, &each.target)).transpose()?;
        let record = QueueRecord {
            id: new_id(),
            name: spec.name.clone().or(definition.as_ref().map(|(name, _)| name.clone())),
            definition,
            values,
            subjects: subjects
                .iter()
                .flatten()
                .map(|host| (host.record.id.clone(), host.record.name.clone()))
                .collect(),
            reason,
            created_at: now(),
            ..QueueRecord::default()
        };
        let mut queue =
            QueueRow { record: record.into(), status: QueueStatus { owner, ..QueueStatus::default() }, spec };
        let subjects = queue.record.subjects.iter().map(|(id, _)| id.clone()).collect();
        if queue.slots() > MAX_SLOTS {
            return Err(Error::too_large(format!(
                "a queue's steps times its subjects are at most {MAX_SLOTS}"
            )));
        }
        queue.status.clearance =
            self.clear(&queue, Clearance { granted_as, subjects, ..Clearance::default() })?.into();
        Ok(queue)
    }

    /// Checks every step against the hosts that it would have now, and against those of an earlier `clearance`.
    pub fn clear(self, queue: &QueueRow, mut clearance: Clearance) -> Result<Clearance> {
        let (graph, steps) = (queue.spec.check()?, queue.spec.steps());
        let (granted_as, is_resumed) = (clearance.granted_as.clone(), !clearance.reach.is_empty());

        let (mut targets, mut checked) = (vec![None; steps.len()], HashSet::new());
        let mut resolved: HashMap<Option<&String>, Vec<&Host>> = HashMap::new();
        for reach in &clearance.reach {
            let hosts: Vec<&Host> = reach.host_ids.iter().filter_map(|id| self.hosts.by_id.get(id)).collect();
            self.users(&hosts, granted_as.as_deref(), reach)?;
        }
        resolved.insert(
            None,
            queue.record.subjects.iter().filter_map(|(id, _)| self.hosts.by_id.get(id)).collect(),
        );
        for (at, step) in graph.order.iter().map(|at| (*at, &steps[*at])) {
            targets[at] = match &step.target {
                Some(StepTarget::Hosts(text)) => Some(text),
                _ => graph.hosts_from[at].and_then(|source| targets[source]),
            };
            let (target, Some(module)) = (targets[at], step.module()) else { continue };
            let is_new = checked.insert((target, module, &step.run_as, &step.secrets));
            if !is_new && BUILT_IN.contains(&module) {
                continue;
            }
            if let Some(text) = target.filter(|_| !resolved.contains_key(&target)) {
                match self.hosts.resolve(self.rights, text) {
                    Ok(hosts) => resolved.insert(target, hosts),
                    // The step may be done, and its host gone. If not, it fails at its turn.
                    Err(_) if is_resumed => continue,
                    Err(error) => return Err(step.blame(error)),
                };
            }
            let (hosts, job) = (&resolved[&target], self.job_of_step(step, "*".into(), &queue.record.values));
            let admitted = job.and_then(|job| {
                is_new.then(|| self.admit(&job, hosts, &mut clearance)).transpose()?;
                self.check_params(&job, hosts)
            });
            admitted.map_err(|error| step.blame(error))?;
        }
        self.ask_approval(&mut clearance);
        let pins =
            resolved.into_iter().filter(|_| clearance.approval.is_some()).filter_map(|(target, hosts)| {
                Some((target?.clone(), hosts.iter().map(|host| host.record.id.clone()).collect()))
            });
        Ok(Clearance { pins: pins.collect(), ..clearance })
    }

    /// `None` if none of its hosts is known any more.
    fn passes(self, clearance: &Clearance, test: impl Fn(&Reach, Candidate) -> bool) -> Option<bool> {
        if clearance
            .subjects
            .iter()
            .filter_map(|id| self.hosts.by_id.get(id))
            .any(|host| !self.rights.sees(host.candidate()))
        {
            return Some(false);
        }
        let mut verdicts = clearance.reach.iter().flat_map(|reach| {
            reach
                .host_ids
                .iter()
                .filter_map(|id| self.hosts.by_id.get(id))
                .map(|host| test(reach, host.candidate()))
        });
        verdicts.next().map(|first| first && verdicts.all(|passes| passes))
    }

    /// Whether these rights show all that a queue or a cron may touch.
    pub fn reads(self, clearance: &Clearance) -> bool {
        self.rights.has_everywhere(Permission::View) || self.reads_hosts(clearance).unwrap_or_default()
    }

    /// `None` if none of its hosts is known.
    pub fn reads_hosts(self, clearance: &Clearance) -> Option<bool> {
        self.passes(clearance, |reach, host| self.rights.reads(host, clearance.kind(reach)))
    }

    /// Whether they have this permission for all of it. The agent's own user is root at the most.
    pub fn covers(self, permission: Permission, clearance: &Clearance) -> bool {
        let is_allowed = |reach: &Reach, host: Candidate| {
            self.rights.may(
                permission,
                Work {
                    host,
                    kind: clearance.kind(reach),
                    run_as: reach.run_as.as_deref().or(Some("root")),
                    secrets: &reach.secrets,
                },
            )
        };
        self.passes(clearance, is_allowed).unwrap_or_else(|| self.rights.has_everywhere(permission))
    }
}

pub fn execution_on(host: &Host, status: ExecutionStatus, position: u32) -> ExecutionRow {
    ExecutionRow {
        position,
        host_id: host.record.id.clone(),
        host: host.record.name.clone(),
        status,
        ..Default::default()
    }
}

impl JobPlan {
    /// `record` has the job's id, its owner and where it comes from. If an approval is needed and the
    /// clearance does not have it yet, the job waits for one.
    pub fn into_submission(self, keys: &Keys, record: JobRecord, entry: Entry) -> Submission {
        let Self { mut spec, mut executions, clearance } = self;
        let (summary, params) = (spec.summary(), Arc::new(spec.params.take().unwrap_or_default()));
        executions.iter_mut().for_each(|execution| execution.job_id.clone_from(&record.id));
        let state = if clearance.awaits_approval() { JobState::AwaitingApproval } else { JobState::Running };
        let Clearance { approval, approver_groups, .. } = clearance;
        let counts = executions.iter().map(|execution| execution.state).collect();
        let module_versions =
            executions.iter().filter_map(|execution| execution.status.module_version.clone()).collect();
        let mut job = JobRow {
            record: JobRecord {
                spec,
                summary,
                module_versions,
                approver_groups,
                created_at: now(),
                ..record
            }
            .into(),
            status: JobStatus { state, approval, counts, ..JobStatus::default() },
            params,
        };
        if state == JobState::AwaitingApproval {
            job.status.approval.get_or_insert_default().fingerprint =
                job_fingerprint(keys, &job, &executions);
        }
        let entry = describe_job(entry.reason(job.record.spec.reason.clone()), &job, &executions);
        Submission { job, executions, entry }
    }
}

/// Covers all that decides what runs where.
pub fn job_fingerprint(keys: &Keys, job: &JobRow, executions: &[ExecutionRow]) -> String {
    let hosts: Vec<_> = executions
        .iter()
        .map(|execution| (&execution.host_id, &execution.status.user, &execution.status.module_version))
        .collect();
    keys.digest(&json!([job.record.id, job.record.owner.user_id, job.record.spec, job.params, hosts]))
}

pub fn queue_fingerprint(keys: &Keys, QueueRow { record, status, spec }: &QueueRow) -> String {
    keys.digest(&json!([record, status.owner.user_id, spec, status.clearance.reach, status.clearance.pins]))
}

/// Sets the queue running, or waiting for the approval that it needs.
pub fn seal_queue(keys: &Keys, queue: &mut QueueRow) {
    queue.status.state = QueueState::Running;
    if queue.status.clearance.awaits_approval() {
        let fingerprint = queue_fingerprint(keys, queue);
        Arc::make_mut(&mut queue.status.clearance).approval.get_or_insert_default().fingerprint = fingerprint;
        queue.status.state = QueueState::AwaitingApproval;
    }
}

pub fn host_names(hosts: &Hosts, clearance: &Clearance) -> BTreeSet<String> {
    clearance.host_ids().into_iter().filter_map(|id| Some(hosts.by_id.get(id)?.record.name.clone())).collect()
}
