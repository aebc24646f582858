//! Crons in agent mode: which hosts should have each, sending them, and taking in what the hosts have fired.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use drover_link::{Link, LinkError};
use drover_model::Timestamp;
use drover_model::crons::{CronRun, RunState};
use drover_model::jobs::{DEFAULT_TIMEOUT_S, JobSpec};
use drover_model::names::shorten;
use drover_model::rights::Kind;
use drover_model::schedule::UTC;
use drover_model::system::WebhookEvent;
use drover_model::target::Target;
use drover_model::timetable::splay_delay_ms;
use drover_schema::methods::AssignCrons;
use drover_schema::{Assignment, CronSet, Ending, Instruct, Reinstruct, Slot};
use drover_store::clearance::{Clearance, Reach};
use drover_store::crons::{CronRecord, FiredBy, Firing, Standing};
use drover_store::executions::ExecutionStatus;
use drover_store::jobs::JobRecord;
use serde_json::json;

use super::Report;
use super::crons::run_of;
use super::delivery::AWAY_MS;
use super::state::Turn;
use crate::app::App;
use crate::audit::Entry;
use crate::caller::Caller;
use crate::crons::LiveCron;
use crate::fleet::Host;
use crate::keys::{Keys, sha256};
use crate::now;
use crate::plan::{JobPlan, Planner, execution_on};

/// Well under the link's limit on a frame.
const MAX_SET_BYTES: usize = 6 << 20;
const LARGE_SET: usize = 64;
/// Twice the longest pause between sweeps.
const SOON_MS: i64 = 2000;
const RESEND_PAUSE: Duration = Duration::from_secs(5);
/// For a report to arrive, once the last moment to start has passed.
const REPORT_TIME_MS: i64 = 5000;

/// Given with an assignment, so that a host can report runs of what it was given and of nothing else.
pub fn ticket(keys: &Keys, cron_id: &str, version: u32, host_id: &str) -> String {
    keys.digest(&json!(["ticket", cron_id, version, host_id]))
}

pub fn send(app: &App, host_id: String, link: &Link, set: &CronSet) {
    let held = set.crons.iter().map(|cron| (cron.cron_id.clone(), cron.version as u32)).collect();
    let (app, reply) = (app.clone(), link.call::<AssignCrons>(set));
    tokio::spawn(async move {
        let held = match reply.await {
            Ok(_) => Some(held),
            Err(LinkError::Closed(_)) => return,
            Err(error) => {
                tracing::warn!("the host {host_id} cannot take its crons: {error}");
                tokio::time::sleep(RESEND_PAUSE).await;
                None
            }
        };
        app.engine.report(&host_id, Report::CronsHeld(held)).await;
    });
}

fn firing_of(host_id: &str, slot: &Slot) -> Firing {
    let by = FiredBy::Host(host_id.into());
    Firing {
        cron_id: slot.cron_id.clone(),
        version: slot.version as u32,
        scheduled_at: Timestamp(slot.scheduled_ms),
        by,
    }
}

#[derive(Clone)]
struct Terms {
    user: Option<String>,
    stamp: Option<String>,
}

/// For each host that the cron's target matches: on what terms it has the cron, or why it may not.
fn verdicts<'a>(cron: &LiveCron, planner: Planner<'a>) -> BTreeMap<&'a String, Result<Terms, String>> {
    let (record, clearance) = (&cron.record, &cron.record.clearance);
    let Some((job, target)) =
        record.spec.job.as_ref().zip(cron.target.as_ref()).filter(|_| record.spec.is_on_agents())
    else {
        return BTreeMap::new();
    };
    // A host that has had it stays listed when the owner loses sight of it.
    let is_known =
        |host: &Host| planner.rights.sees(host.candidate()) || cron.hosts.contains_key(&host.record.id);
    let hosts: Vec<&Host> =
        planner.hosts.matching(target).filter(|host| !host.record.revoked && is_known(host)).collect();
    let whole = Clearance {
        reach: vec![Reach::new(job, None, hosts.iter().map(|host| &host.record.id))],
        ..Clearance::default()
    };
    let (rules, stock) = (planner.rules_over(&whole), &planner.directory.stock);
    let flaw = target.check_labels().map_err(|error| error.message);
    let verdict = |host: &Host| {
        flaw.clone()?;
        let user = planner.user_on(host, Kind { module: &job.module, queue: None }, &whole.reach[0]);
        let user = user.map_err(|denied| format!("its owner may not run this on {denied}"))?;
        let version = stock.version_on(&job.module, host).map_err(|error| error.message)?;
        version
            .map(|version| version.manifest.fill(&job.params.clone().unwrap_or_default()))
            .transpose()
            .map_err(|error| error.message)?;
        let version = version.map(|version| version.manifest.version.clone());
        let secrets = stock.secrets_on(job, host).map_err(|error| error.message)?;
        let stamp =
            (version.is_some() || !secrets.is_empty()).then(|| sha256(json!([version, secrets]).to_string()));
        let here = || Clearance {
            reach: vec![Reach::new(job, version.clone(), [&host.record.id])],
            ..Clearance::default()
        };
        let is_approved = |name| clearance.approved_rules().contains(name) && clearance.includes(&here());
        match rules
            .iter()
            .find(|rule| rule.covers(&job.module, host.candidate()) && !is_approved(&rule.rule.name))
        {
            Some(rule) => Err(format!(
                "the approval rule `{}` covers it here; edit the cron to ask for approval",
                rule.rule.name
            )),
            None => Ok(Terms { user, stamp }),
        }
    };
    hosts.into_iter().map(|host| (&host.record.id, verdict(host))).collect()
}

impl Turn<'_> {
    /// Works out which hosts should have the cron. One that gains it fires the slots after `from`.
    pub fn assign(&mut self, id: &String, from: Timestamp) {
        let cron = self.crons.by_id.get_mut(id).expect("it is known");
        let rights = self.directory.rights_of(&cron.record.owner);
        let verdicts =
            verdicts(cron, Planner { hosts: self.hosts, directory: self.directory, rights: &rights });
        verdicts.keys().for_each(|host_id| _ = cron.hosts.entry((*host_id).clone()).or_default());
        let (is_active, is_on_agents) = (cron.record.is_active(), cron.record.spec.is_on_agents());
        let (mut gained, mut lost, mut withheld) = (Vec::new(), Vec::new(), None);
        cron.hosts.retain(|host_id, standing| {
            let (verdict, before) = (verdicts.get(host_id), standing.clone());
            let user = verdict.and_then(|verdict| verdict.as_ref().ok()).filter(|_| is_active);
            standing.assigned_after = user.map(|_| before.assigned_after.unwrap_or(from));
            (standing.user, standing.stamp) =
                user.cloned().map_or((None, None), |terms| (terms.user, terms.stamp));
            standing.note = verdict.and_then(|verdict| verdict.clone().err());
            standing.is_overdue &= user.is_some();
            withheld =
                withheld.take().or(standing.note.clone().filter(|_| is_active && before.note.is_none()));
            let host = self.hosts.by_id.get(host_id).filter(|host| !host.record.revoked);
            let is_kept = host.is_some()
                && (verdict.is_some()
                    || standing.held_version.is_some()
                    || before.assigned_after.is_some()
                    || !is_on_agents);
            if *standing != before || !is_kept {
                self.changes.standings.insert((id.clone(), host_id.clone()));
                self.changes.hosts_to_assign.insert(host_id.clone());
            }
            match (before.assigned_after, user) {
                (None, Some(_)) => gained.extend(host.map(|host| &host.record.name)),
                (Some(_), None) => lost.extend(host.map(|host| &host.record.name)),
                _ => {}
            }
            if is_kept && self.crons.on_agents.contains(id) {
                self.crons.by_host.note(host_id, id);
            } else {
                self.crons.by_host.forget(host_id, id);
            }
            is_kept
        });
        cron.check_at = Timestamp(0);
        for (action, hosts) in [("cron.assign", gained), ("cron.withdraw", lost)]
            .into_iter()
            .filter(|(_, hosts)| !hosts.is_empty())
        {
            let details = json!({"cron_id": id, "name": cron.record.name(), "version": cron.record.version, "hosts": hosts});
            self.changes.entries.push(Caller::system().entry(action).details(details));
        }
        let run = CronRun {
            scheduled_at: from,
            state: RunState::Failed,
            version: cron.record.version,
            note: withheld,
            ..CronRun::default()
        };
        if run.note.is_some() {
            self.tell_of_cron(id, WebhookEvent::CronFailing, Some(&run));
        }
    }

    /// A host is always sent its whole set. Where that is large, new crons that are not due soon go together at the next sweep.
    pub fn assign_new(&mut self, id: &String, from: Timestamp) {
        let urgent = std::mem::take(&mut self.changes.hosts_to_assign);
        self.assign(id, from);
        let first_slot = self.crons.by_id[id].timetable.schedule.after(from);
        if first_slot.is_some_and(|slot| slot.0 > now().0 + SOON_MS) {
            let crowded = self
                .changes
                .hosts_to_assign
                .extract_if(|host_id| self.crons.by_host.count(host_id) > LARGE_SET);
            self.work.hosts_to_assign_later.extend(crowded);
        }
        self.changes.hosts_to_assign.extend(urgent);
    }

    /// Follows changes of hosts and of access, and finds the hosts that have not reported on a slot.
    pub fn review_assignments(&mut self) {
        let (changed, with_new_facts) =
            (std::mem::take(&mut self.hosts.changed), std::mem::take(&mut self.hosts.with_new_facts));
        let has_new_access = self.work.access_version != Some(self.directory.access_version);
        self.work.access_version = Some(self.directory.access_version);
        // Hosts need a moment to come back, and to report, after an outage of the scheduler.
        let has_settled = self.now_ms >= self.work.loaded_ms + AWAY_MS;
        let now = now();
        let concerns = |cron: &LiveCron, target: &Target| {
            // Each goes through the smaller side, since a whole fleet may have come at once.
            let has_standing =
                |ids: &HashSet<String>, test: fn(&Standing) -> bool| match ids.len() < cron.hosts.len() {
                    true => ids.iter().any(|id| cron.hosts.get(id).is_some_and(test)),
                    false => cron.hosts.iter().any(|(id, standing)| test(standing) && ids.contains(id)),
                };
            let is_matched = |ids: &HashSet<String>| match target {
                Target::Names(names) if names.len() < ids.len() => {
                    self.hosts.matching(target).any(|host| ids.contains(&host.record.id))
                }
                _ => ids
                    .iter()
                    .filter_map(|id| self.hosts.by_id.get(id))
                    .any(|host| target.matches(host.candidate())),
            };
            let involves = |ids: &HashSet<String>| has_standing(ids, |_| true) || is_matched(ids);
            let is_of_facts =
                |term: &&Target| matches!(term, Target::Fact(..) | Target::Address(_) | Target::Network(_));
            has_new_access
                || involves(&changed)
                // The agent's own user is a fact too.
                || has_standing(&with_new_facts, |standing| standing.user.is_some() || standing.note.is_some())
                || (!with_new_facts.is_empty() && target.terms().iter().any(is_of_facts) && involves(&with_new_facts))
        };
        let crons = self
            .crons
            .on_agents
            .iter()
            .map(|id| &self.crons.by_id[id])
            .filter(|cron| cron.record.spec.is_on_agents());
        let due = crons.map(|cron| {
            (
                cron,
                cron.target.as_ref().is_some_and(|target| concerns(cron, target)),
                has_settled && cron.check_at <= now,
            )
        });
        let due: Vec<_> = due
            .filter(|(_, is_stale, is_due)| *is_stale || *is_due)
            .map(|(cron, is_stale, is_due)| (cron.record.id.clone(), is_stale, is_due))
            .collect();
        for (id, is_stale, is_due) in due {
            if is_stale {
                self.assign(&id, now);
            }
            if is_due {
                self.find_overdue(&id, now);
            }
        }
    }

    fn find_overdue(&mut self, id: &String, now: Timestamp) {
        let cron = self.crons.by_id.get_mut(id).expect("it is known");
        let patience_ms = cron.timetable.lateness_ms
            + i64::from(cron.record.spec.splay_s.unwrap_or_default()) * 1000
            + REPORT_TIME_MS;
        let busy: HashSet<&String> = cron
            .open
            .values()
            .filter_map(|by| if let FiredBy::Host(id) = by { Some(id) } else { None })
            .collect();
        let (mut overdue, mut next_slots) = (Vec::new(), HashMap::new());
        cron.check_at = Timestamp(i64::MAX);
        for (host_id, standing) in cron.hosts.iter_mut().filter(|(_, standing)| !standing.is_overdue) {
            let Some(assigned_after) = standing.assigned_after else { continue };
            let reached = standing.handled.max(assigned_after).max(cron.record.updated_at);
            let Some(slot) =
                *next_slots.entry(reached).or_insert_with(|| cron.timetable.schedule.after(reached))
            else {
                continue;
            };
            let host = self.hosts.by_id.get(host_id);
            let is_held_up = host.is_some_and(|host| host.link.is_some()) && busy.contains(&host_id);
            if slot.0 + patience_ms > now.0 {
                cron.check_at = cron.check_at.min(Timestamp(slot.0 + patience_ms));
            } else if is_held_up {
                cron.check_at = cron.check_at.min(now.plus_seconds(5));
            } else {
                standing.is_overdue = true;
                self.changes.standings.insert((id.clone(), host_id.clone()));
                let host = host.map(|host| host.record.name.clone());
                let note = Some("the host has not reported on this slot".into());
                overdue.push(CronRun {
                    scheduled_at: slot,
                    state: RunState::Missed,
                    version: cron.record.version,
                    host,
                    note,
                    ..CronRun::default()
                });
            }
        }
        overdue.iter().for_each(|run| self.tell_of_cron(id, WebhookEvent::CronOverdue, Some(run)));
    }

    /// Makes the whole set of each host whose crons have changed, or that has just connected.
    pub fn plan_cron_sets(&mut self) {
        // Or a host could be sent a version of a module that nobody has approved.
        let is_stale =
            self.work.access_version != Some(self.directory.access_version) || !self.hosts.changed.is_empty();
        if is_stale && !self.changes.hosts_to_assign.is_empty() {
            self.review_assignments();
        }
        for host_id in std::mem::take(&mut self.changes.hosts_to_assign) {
            self.configure(&host_id);
            let Some(link) = self.hosts.by_id.get_mut(&host_id).and_then(|host| host.link.as_mut()) else {
                continue;
            };
            // One set is on its way at a time; changes meanwhile go together in the next.
            link.assigning = Some(link.assigning.is_some());
            if link.assigning == Some(true) {
                continue;
            }
            let (link, host, stock) = (link.link.clone(), &self.hosts.by_id[&host_id], &self.directory.stock);
            let (mut set, mut bytes) = (CronSet::default(), 0);
            for cron in self.crons.given_to(&host_id).iter().map(|id| &self.crons.by_id[id]) {
                let Some(standing) = cron.hosts.get(&host_id) else { continue };
                if let Some(at) = cron.record.handed_over_at.filter(|_| cron.record.spec.paused != Some(true))
                {
                    set.handed_over.insert(cron.record.id.clone(), at.0);
                }
                if let Some((job, after)) = cron.record.spec.job.as_ref().zip(standing.assigned_after) {
                    let bare = assignment(self.keys, cron, job, &host_id, standing, after);
                    // If it fails, the next review withdraws the cron from this host, and says why.
                    let work = stock
                        .version_on(&job.module, host)
                        .and_then(|version| stock.equip(self.keys, job, version, host, bare.work.clone()));
                    let Ok(work) = work else { continue };
                    bytes += 1024
                        + job.params_bytes()
                        + work.secrets.iter().flatten().map(|(_, value)| value.len()).sum::<usize>();
                    set.crons.extend((bytes <= MAX_SET_BYTES).then_some(Assignment { work, ..bare }));
                }
            }
            if bytes > MAX_SET_BYTES {
                tracing::warn!(
                    "the crons of the host {host_id} are over {MAX_SET_BYTES} bytes; it is not sent the newest"
                );
            }
            self.changes.cron_sets.push((host_id, link, set));
        }
    }

    pub fn take_held_crons(&mut self, host_id: &String, held: Option<HashMap<String, u32>>) {
        let link = self.hosts.by_id.get_mut(host_id).and_then(|host| host.link.as_mut());
        if link.and_then(|link| link.assigning.take()) == Some(true) || held.is_none() {
            self.changes.hosts_to_assign.insert(host_id.clone());
        }
        let Some(held) = held else { return };
        for id in &self.crons.given_to(host_id) {
            let standing = self.crons.by_id.get_mut(id).and_then(|cron| cron.hosts.get_mut(host_id));
            if let Some(standing) = standing.filter(|standing| standing.held_version != held.get(id).copied())
            {
                standing.held_version = held.get(id).copied();
                self.changes.standings.insert((id.clone(), host_id.clone()));
                // So that a host that has let go of a cron is no longer listed with it.
                self.hosts.changed.extend(standing.held_version.is_none().then(|| host_id.clone()));
            }
        }
    }

    pub fn adopt_unrun(&mut self, host_id: &str, slot: &Slot, result: &Reinstruct) {
        let (firing, host) =
            (firing_of(host_id, slot), self.hosts.by_id.get(host_id).map(|host| host.record.name.clone()));
        let state = if result.ending == Some(Ending::MISSED) { RunState::Missed } else { RunState::Skipped };
        let note = result.error.as_deref().map(|why| shorten(why, 200));
        self.record_run(&firing, CronRun { host, note, ..run_of(&firing, state) });
    }

    /// Makes a job of a run that the host has started, as if the scheduler had sent it.
    pub fn adopt_job(&mut self, host_id: &str, job_id: &str, slot: &Slot, cron: &CronRecord) {
        let Some((host, job)) = self.hosts.by_id.get(host_id).zip(cron.spec.job.as_ref()) else { return };
        let execution = execution_on(
            host,
            ExecutionStatus {
                user: job.run_as.clone(),
                sent_ms: Some(self.now_ms),
                code_page: self.directory.stock.code_page(&job.module, host),
                ..ExecutionStatus::default()
            },
            0,
        );
        let approval = cron.clearance.approval.clone().filter(|_| !cron.clearance.awaits_approval());
        let plan = JobPlan {
            spec: JobSpec { target: host.record.name.clone(), ..job.clone() },
            executions: vec![execution],
            clearance: Clearance { approval, ..Clearance::default() },
        };
        let record = JobRecord {
            id: job_id.into(),
            owner: cron.owner.clone(),
            firing: Some(firing_of(host_id, slot)),
            ..JobRecord::default()
        };
        let mut submission =
            plan.into_submission(self.keys, record, Entry::for_owner("job.create", &cron.owner, &None));
        submission.job.status.released = 1;
        self.open_job(submission).expect("a job with no batches always opens");
    }
}

fn assignment(
    keys: &Keys,
    cron: &LiveCron,
    job: &JobSpec,
    host_id: &str,
    standing: &Standing,
    after: Timestamp,
) -> Assignment {
    let (CronRecord { id, version, spec, .. }, timetable) = (&*cron.record, &cron.timetable);
    Assignment {
        cron_id: id.clone(),
        version: *version as i32,
        ticket: ticket(keys, id, *version, host_id),
        rule: spec.rule.clone(),
        zone: spec.zone.as_deref().unwrap_or(UTC).into(),
        overlap: timetable.overlap.to_string(),
        lateness_ms: timetable.lateness_ms,
        catch_up: timetable.catches_up,
        delay_ms: splay_delay_ms(spec.splay_s.unwrap_or_default(), id, host_id),
        after_ms: after.0,
        reported_ms: standing.handled.0,
        work: Instruct {
            instruct: Some(job.module.clone()),
            param: job.params.clone(),
            timeout_ms: Some(i64::from(job.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S)) * 1000),
            run_as: standing.user.clone(),
            ..Instruct::default()
        },
        until_ms: None,
    }
}
