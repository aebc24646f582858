//! Reading crons, their runs and how they stand. A cron is shown to those who can see all of its hosts.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use drover_model::access::Permission;
use drover_model::crons::{
    Cron, CronHost, CronRun, CronState, DEFAULT_LATENESS_S, Firings, GetCron, ListCronHosts, ListCronRuns,
    ListCrons, PreviewCron,
};
use drover_model::schedule::{Schedule, UTC};
use drover_model::target::Target;
use drover_model::timetable::splay_delay_ms;
use drover_model::{Error, Page, Result, Timestamp, names, page_size};
use drover_store::clearance::{Clearance, Reach};
use drover_store::crons::{CronRecord, Standing};

use crate::app::App;
use crate::caller::Caller;
use crate::crons::LiveCron;
use crate::fleet::Host;
use crate::now;
use crate::plan::Planner;

const STALLED_S: u32 = 900;

/// What it was made for, and the hosts that it has come to since.
pub fn reach(cron: &LiveCron) -> Clearance {
    let mut clearance = cron.record.clearance.clone();
    if let Some(job) = &cron.record.spec.job {
        clearance.extend(Reach::new(job, None, cron.hosts.keys()));
    }
    clearance
}

/// Its owner must be able to stop it, whatever rights they have left.
pub fn is_visible(planner: Planner, caller: &Caller, cron: &LiveCron) -> bool {
    planner.rights.has_everywhere(Permission::View)
        || caller.is_whole(&cron.record.owner)
        || planner.reads(&reach(cron))
}

pub fn is_on(cron: &LiveCron, host: &Host) -> bool {
    match &cron.target {
        Some(target) => target.matches(host.candidate()),
        None => cron.record.clearance.reach.iter().any(|reach| reach.host_ids.contains(&host.record.id)),
    }
}

/// Looks at a cron that the caller can see.
pub fn with<T>(
    app: &App,
    caller: &Caller,
    id: &str,
    look: impl FnOnce(Planner, &LiveCron) -> Result<T>,
) -> Result<T> {
    caller.require_somewhere(Permission::View)?;
    app.plan(&caller.rights, |planner| {
        let crons = app.crons.read();
        let cron = crons.find(id).filter(|cron| is_visible(planner, caller, cron));
        look(planner, cron.ok_or_else(|| Error::not_found("there is no such cron"))?)
    })
}

pub fn record(app: &App, caller: &Caller, id: &str) -> Result<Arc<CronRecord>> {
    with(app, caller, id, |_, cron| Ok(cron.record.clone()))
}

fn state(record: &CronRecord) -> CronState {
    match (record.clearance.awaits_approval(), record.is_active()) {
        (true, _) => CronState::AwaitingApproval,
        (_, true) => CronState::Active,
        _ => CronState::Paused,
    }
}

/// Whether it is failing, and whether it is overdue.
fn troubles(cron: &LiveCron) -> (bool, bool) {
    // Its slots have been used up by a clock that was ahead.
    let is_stalled = |standing: &Standing| standing.handled > now().plus_seconds(STALLED_S);
    let is_active = cron.record.is_active();
    if cron.record.spec.is_on_agents() {
        let is_withheld = is_active && cron.hosts.values().any(|standing| standing.note.is_some());
        let is_overdue = cron.assigned().any(|standing| standing.is_overdue || is_stalled(standing));
        return (is_withheld || cron.assigned().any(|standing| standing.is_failing), is_overdue);
    }
    (cron.own.is_failing, is_active && (cron.own.is_overdue || is_stalled(&cron.own)))
}

fn next_slot(cron: &LiveCron, delay_ms: i64) -> Option<Timestamp> {
    let reached =
        if cron.record.spec.is_on_agents() { Timestamp(now().0 - delay_ms) } else { cron.own.handled };
    cron.timetable.schedule.after(reached).filter(|_| cron.record.is_active())
}

pub fn describe(planner: Planner, caller: &Caller, cron: &LiveCron) -> Cron {
    let is_shown = |run: &CronRun| {
        run.host.as_ref().is_none_or(|name| planner.hosts.visible(planner.rights, name).is_ok())
    };
    let (record, spec, (failing, overdue)) = (&cron.record, cron.record.spec.clone(), troubles(cron));
    let current = cron.assigned().filter(|standing| standing.held_version == Some(record.version));
    Cron {
        id: record.id.clone(),
        name: record.name().into(),
        state: state(record),
        version: record.version,
        hosts_assigned: spec.is_on_agents().then(|| cron.assigned().count() as u32),
        hosts_current: spec.is_on_agents().then(|| current.count() as u32),
        tasker: record.tasker.clone(),
        rule: spec.rule,
        zone: spec.zone.unwrap_or(UTC.into()),
        mode: spec.mode.unwrap_or_default(),
        job: caller.shown(spec.job),
        queue: caller.shown(spec.queue),
        overlap: spec.overlap.unwrap_or_default(),
        lateness_s: spec.lateness_s.unwrap_or(DEFAULT_LATENESS_S),
        catch_up: spec.catch_up.unwrap_or_default(),
        splay_s: spec.splay_s.unwrap_or_default(),
        paused: spec.paused.unwrap_or_default(),
        owner: record.owner.name.clone(),
        approval: record.clearance.approval.clone(),
        hosts_approved: None,
        created_at: record.created_at,
        updated_at: record.updated_at,
        next_at: next_slot(cron, 0)
            .filter(|_| cron.is_fired_by_scheduler() || cron.assigned().next().is_some()),
        last_run: cron.own.last_run.clone().filter(is_shown),
        failing,
        overdue,
    }
}

pub fn show(app: &App, caller: &Caller, id: &str) -> Result<Cron> {
    with(app, caller, id, |planner, cron| {
        let clearance = &cron.record.clearance;
        let hosts_approved = clearance
            .approval
            .as_ref()
            .map(|_| crate::plan::host_names(planner.hosts, clearance).into_iter().collect());
        Ok(Cron { hosts_approved, ..describe(planner, caller, cron) })
    })
}

pub async fn get(app: App, caller: Caller, GetCron { id }: GetCron) -> Result<Cron> {
    show(&app, &caller, &id)
}

pub async fn list(app: App, caller: Caller, wanted: ListCrons) -> Result<Page<Cron>> {
    caller.require_somewhere(Permission::View)?;
    let (size, cursor) = (page_size(wanted.limit)?, wanted.cursor.unwrap_or_default());
    app.plan(&caller.rights, |planner| {
        let hosts = wanted.target.map(|target| planner.hosts.resolve(&caller.rights, &target)).transpose()?;
        let is_among = |cron: &LiveCron, hosts: &Vec<&Host>| match &cron.target {
            Some(Target::Names(names)) => names
                .iter()
                .any(|name| hosts.binary_search_by_key(&&**name, |host| host.candidate().name).is_ok()),
            _ => hosts.iter().any(|host| is_on(cron, host)),
        };
        let crons = app.crons.read();
        let found = crons
            .ids_by_name
            .range::<str, _>((Excluded(&*cursor), Unbounded))
            .map(|(_, id)| &crons.by_id[id])
            .filter(|cron| {
                wanted.state.is_none_or(|wanted| wanted == state(&cron.record))
                    && wanted.troubled.is_none_or(|wanted| wanted == (troubles(cron) != (false, false)))
                    && hosts.as_ref().is_none_or(|hosts| is_among(cron, hosts))
                    && is_visible(planner, &caller, cron)
            });
        Ok(Page::cut(found.map(|cron| describe(planner, &caller, cron)), size, |cron| {
            cron.name.to_lowercase()
        }))
    })
}

pub async fn runs(
    app: App,
    caller: Caller,
    ListCronRuns { id, host, cursor, limit }: ListCronRuns,
) -> Result<Page<CronRun>> {
    let (cron, size) = (record(&app, &caller, &id)?, page_size(limit)?);
    let host_id = host
        .map(|name| Ok::<_, Error>(app.fleet.read().visible(&caller.rights, &name)?.record.id.clone()))
        .transpose()?;
    let parse = |cursor: String| {
        cursor.split_once('_').and_then(|(time, source)| Some((time.parse().ok()?, source.into())))
    };
    let after = cursor
        .map(|cursor| parse(cursor).ok_or_else(|| Error::invalid("that is not a cursor of this list")))
        .transpose()?;
    let rows = app.store.read().await?.cron_runs(&cron.id, host_id.as_deref(), after, size + 1).await?;
    let mut page = Page::cut(rows, size, |((time, source), _)| format!("{time}_{source}"));
    // The cron may once have been on hosts that the caller cannot see.
    let fleet = app.fleet.read();
    let sees = |id: &String| {
        caller.rights.sees_every_host()
            || fleet.by_id.get(id).is_some_and(|host| caller.rights.sees(host.candidate()))
    };
    page.items.retain(|((_, source), run)| run.host.is_none() || sees(source));
    Ok(page.map(|(_, run)| run))
}

pub async fn hosts(
    app: App,
    caller: Caller,
    ListCronHosts { id, cursor, limit }: ListCronHosts,
) -> Result<Page<CronHost>> {
    with(&app, &caller, &id, |planner, cron| {
        let record = &cron.record;
        let hosts = planner
            .hosts
            .after(&cursor.unwrap_or_default())
            .filter(|host| caller.rights.sees(host.candidate()));
        let listed = hosts.filter_map(|host| {
            let standing = cron.hosts.get(&host.record.id).cloned();
            let standing = standing
                .or_else(|| (!record.spec.is_on_agents() && is_on(cron, host)).then(Default::default))?;
            let assigned = standing.assigned_after.is_some();
            let delay_ms =
                splay_delay_ms(record.spec.splay_s.unwrap_or_default(), &record.id, &host.record.id);
            Some(CronHost {
                host: host.record.name.clone(),
                host_id: host.record.id.clone(),
                assigned,
                version: standing.held_version,
                current: standing.held_version == assigned.then_some(record.version),
                note: standing.note,
                last_run: standing.last_run,
                next_at: next_slot(cron, delay_ms).filter(|_| assigned || !record.spec.is_on_agents()),
                durations_ms: standing.durations_ms,
                failing: standing.is_failing,
                overdue: if record.spec.is_on_agents() { standing.is_overdue } else { troubles(cron).1 },
            })
        });
        Ok(Page::cut(listed, page_size(limit)?, |one| one.host.to_lowercase()))
    })
}

pub async fn preview(
    _: App,
    caller: Caller,
    PreviewCron { rule, zone, after, count }: PreviewCron,
) -> Result<Firings> {
    caller.require_somewhere(Permission::View)?;
    names::within("count", count, 1..=1000)?;
    let schedule = Schedule::new(&rule, zone.as_deref())?;
    Ok(Firings {
        words: schedule.words(),
        items: schedule.firings(after.unwrap_or_else(now)).take(count.unwrap_or(5) as usize).collect(),
    })
}
