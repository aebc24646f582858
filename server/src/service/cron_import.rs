//! The crontabs that hosts already have: reading them, and turning them into paused crons.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use drover_model::access::Permission;
use drover_model::crons::{
    Cron, CronImport, CronMode, CronSpec, Crontab, Crontabs, ImportCrons, Imported, ListCrontabs, Overlap,
    RejectedLine,
};
use drover_model::crontab::{self, Line};
use drover_model::jobs::{JobSpec, MAX_DURATION_S, SHELL};
use drover_model::names::shorten;
use drover_model::rights::{Kind, Work};
use drover_model::{Error, ErrorKind, Result, schedule};
use drover_schema::methods::ReadCrontabs;
use drover_store::crons::CronRecord;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{cron_views, crons};
use crate::app::App;
use crate::caller::Caller;
use crate::fleet::Host;

const HOST_TIME: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 64;
const MAX_CRONS: usize = 10_000;

/// What an import needs to know of a host.
#[derive(Clone)]
struct Source {
    id: String,
    name: String,
    zone: Option<String>,
}

/// Crontabs hold secrets, so they are for those who could read them with a command anyway.
fn readable(caller: &Caller, host: &Host) -> Result<()> {
    let work = Work {
        host: host.candidate(),
        kind: Kind { module: SHELL, queue: None },
        run_as: Some("root"),
        secrets: &Default::default(),
    };
    if caller.rights.may(Permission::Run, work) {
        return Ok(());
    }
    Err(Error::forbidden(format!(
        "reading crontabs takes the right to run `shell` on {} as root",
        host.record.name
    )))
}

async fn read(app: &App, host_id: &str) -> Result<Crontabs> {
    let silent = || Error::conflict("the host is offline, or does not answer");
    let reply = app.fleet.link(host_id).ok_or_else(silent)?.call::<ReadCrontabs>(&String::new());
    let files = tokio::time::timeout(HOST_TIME, reply).await.ok().and_then(Result::ok).ok_or_else(silent)?;
    let (tasks, files): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| file.is_task == Some(true));
    let crontabs = files.into_iter().map(|file| Crontab {
        path: file.path,
        user: file.user,
        text: String::from_utf8_lossy(&file.text).into(),
        error: file.error,
    });
    Ok(Crontabs {
        items: crontabs.collect(),
        tasks: tasks.into_iter().map(crate::scheduled_tasks::read).collect(),
    })
}

pub async fn crontabs(app: App, caller: Caller, operation: ListCrontabs) -> Result<Crontabs> {
    caller.require_somewhere(Permission::Run)?;
    let (id, name) = {
        let fleet = app.fleet.read();
        let host = fleet.visible(&caller.rights, &operation.name)?;
        readable(&caller, host).map(|()| (host.record.id.clone(), host.record.name.clone()))?
    };
    let found = read(&app, &id).await?;
    let paths: Vec<String> = found
        .items
        .iter()
        .map(|crontab| &crontab.path)
        .chain(found.tasks.iter().map(|task| &task.name))
        .take(1000)
        .map(|path| shorten(path, 200))
        .collect();
    app.record(caller.did(&operation).host(&name).details(json!({"paths": paths}))).await?;
    Ok(found)
}

/// Each distinct line, with the hosts that have it and where it was first seen.
#[derive(Default)]
struct Findings {
    lines: BTreeMap<Line, (BTreeSet<String>, RejectedLine)>,
    rejected: Vec<RejectedLine>,
}

impl Findings {
    fn take(
        &mut self,
        place: RejectedLine,
        lines: Vec<(u32, Result<Line, String>)>,
        user: &Option<String>,
        hosts: &[Source],
    ) {
        for (number, line) in lines {
            let place = RejectedLine { line: Some(number), ..place.clone() };
            let line = match line {
                Ok(line) => line,
                Err(why) => {
                    self.rejected.push(RejectedLine { why, ..place });
                    continue;
                }
            };
            for host in hosts {
                let Some(zone) = line.zone.clone().or(host.zone.clone()) else {
                    let why = "the host reports no time zone that is known; give `zone`".into();
                    self.rejected.push(RejectedLine { host: Some(host.name.clone()), why, ..place.clone() });
                    continue;
                };
                let line =
                    Line { zone: Some(zone), user: line.user.clone().or(user.clone()), ..line.clone() };
                self.lines
                    .entry(line)
                    .or_insert_with(|| (BTreeSet::new(), place.clone()))
                    .0
                    .insert(host.name.clone());
            }
        }
    }

    async fn of_hosts(app: &App, hosts: &[Source]) -> Self {
        let mut findings = Self::default();
        let mut answers = stream::iter(hosts.to_vec())
            .map(|host| async move { (read(app, &host.id).await, host) })
            .buffered(AT_ONCE);
        while let Some((crontabs, host)) = answers.next().await {
            let place = RejectedLine { host: Some(host.name.clone()), ..RejectedLine::default() };
            let crontabs = crontabs.inspect_err(|error| {
                findings.rejected.push(RejectedLine { why: error.message.clone(), ..place.clone() })
            });
            let Crontabs { items, tasks } = crontabs.unwrap_or_default();
            if !tasks.is_empty() {
                findings.rejected.push(RejectedLine {
                    why: "the jobs of Task Scheduler can be listed, but not imported".into(),
                    ..place.clone()
                });
            }
            for Crontab { path, user, text, error } in items {
                let place = RejectedLine { path: Some(path), ..place.clone() };
                findings.rejected.extend(error.map(|why| RejectedLine { why, ..place.clone() }));
                findings.take(
                    place,
                    crontab::parse(&text, user.is_none()),
                    &user,
                    std::slice::from_ref(&host),
                );
            }
        }
        findings
    }
}

/// As cron would run it: overlapping freely, and for as long as it likes.
fn spec_of(line: &Line, target: String, mode: Option<CronMode>) -> CronSpec {
    let job = JobSpec {
        target,
        module: SHELL.into(),
        params: Some(line.params.clone()),
        timeout_s: Some(MAX_DURATION_S),
        run_as: line.user.clone(),
        ..JobSpec::default()
    };
    let unique = crate::new_id();
    CronSpec {
        name: Some(format!("{}-{}", line.program, &unique[unique.len() - 6..])),
        rule: line.rule.clone(),
        zone: line.zone.clone(),
        mode: mode.or(Some(CronMode::Agent)),
        job: Some(job),
        overlap: Some(Overlap::Allow),
        splay_s: line.splay_s,
        paused: Some(true),
        ..CronSpec::default()
    }
}

enum Outcome {
    Created(Cron),
    Extended(Cron),
    Unchanged(Vec<Cron>),
}

struct Importing<'a> {
    app: &'a App,
    caller: &'a Caller,
    operation: &'a ImportCrons,
    total_hosts: usize,
    /// What earlier imports made, by the digest of the line.
    earlier: HashMap<String, Vec<Arc<CronRecord>>>,
}

impl Importing<'_> {
    async fn line(&self, line: Line, mut hosts: BTreeSet<String>) -> Result<Outcome> {
        let (Self { app, caller, .. }, input) = (self, &self.operation.input);
        let key =
            app.keys.digest(&json!(Line { user: line.user.clone().or(Some("root".into())), ..line.clone() }));
        let (mut covering, earlier) = (Vec::new(), self.earlier.get(&key).map_or(&[][..], Vec::as_slice));
        for record in earlier {
            cron_views::with(app, caller, &record.id, |planner, cron| {
                let covered = hosts.extract_if(.., |name| {
                    planner.hosts.named(name).is_some_and(|host| cron_views::is_on(cron, host))
                });
                covering.extend((covered.count() > 0).then(|| cron_views::describe(planner, caller, cron)));
                Ok(())
            })?;
        }
        if hosts.is_empty() {
            return Ok(Outcome::Unchanged(covering));
        }
        let is_whole_target = input.text.is_some() && hosts.len() == self.total_hosts;
        let target = if is_whole_target { input.target.clone() } else { Vec::from_iter(hosts).join(",") };
        let mut spec = spec_of(&line, target, input.mode);
        let is_untouched = |record: &&Arc<CronRecord>| {
            record.is_as_imported
                && record.spec.paused == Some(true)
                && record.spec.mode == spec.mode
                && caller.is_whole(&record.owner)
        };
        let before = earlier.iter().find(is_untouched).map(|record| &**record);
        if let Some((before, (job, old_job))) =
            before.zip(spec.job.as_mut().zip(before.and_then(|before| before.spec.job.as_ref())))
        {
            (job.target, spec.name) =
                (format!("{},{}", old_job.target, job.target), before.spec.name.clone());
        }
        let record = CronRecord {
            import_key: Some(key),
            is_as_imported: true,
            ..crons::plan(app, caller, spec, before).await?
        };
        let entry = caller.entry(if before.is_some() { "cron.update" } else { "cron.create" });
        let cron = crons::save(app, caller, before, record, entry).await?;
        Ok(if before.is_some() { Outcome::Extended(cron) } else { Outcome::Created(cron) })
    }
}

pub async fn import(app: App, caller: Caller, operation: ImportCrons) -> Result<Imported> {
    caller.require_somewhere(Permission::Run)?;
    let CronImport { target, text, system, run_as, zone, .. } = &operation.input;
    zone.as_deref().map(schedule::zone).transpose()?;
    if (text.is_none() && (system.is_some() || run_as.is_some()))
        || (*system == Some(true) && run_as.is_some())
    {
        return Err(Error::invalid(
            "`system` and `run_as` each say whose lines `text` has; give one of them, with `text`",
        ));
    }
    let source = |host: &&Host| {
        text.as_ref().map_or_else(|| readable(&caller, host), |_| Ok(()))?;
        let own_zone = host.contact.facts.get("zone").filter(|name| schedule::zone(name).is_ok());
        Ok(Source {
            id: host.record.id.clone(),
            name: host.record.name.clone(),
            zone: zone.as_ref().or(own_zone).cloned(),
        })
    };
    let hosts =
        app.fleet.read().resolve(&caller.rights, target)?.iter().map(source).collect::<Result<Vec<_>>>()?;
    let mut findings = Findings::default();
    match text {
        Some(text) => findings.take(
            RejectedLine::default(),
            crontab::parse(text, system.unwrap_or_default()),
            run_as,
            &hosts,
        ),
        None => findings = Findings::of_hosts(&app, &hosts).await,
    }
    if findings.lines.len() > MAX_CRONS {
        return Err(Error::too_large(format!("one import makes at most {MAX_CRONS} crons")));
    }
    let names: Vec<&String> = hosts.iter().map(|host| &host.name).collect();
    let details = json!({"hosts": names, "from": if text.is_some() { "text" } else { "hosts" }, "lines": findings.lines.len()});
    app.record(caller.did(&operation).details(details)).await?;

    let _turn = app.guards.hold_key("import").await;
    let mut importing = Importing {
        app: &app,
        caller: &caller,
        operation: &operation,
        total_hosts: hosts.len(),
        earlier: HashMap::new(),
    };
    app.plan(&caller.rights, |planner| {
        for cron in app.crons.read().by_id.values() {
            if let Some(key) =
                cron.record.import_key.clone().filter(|_| cron_views::is_visible(planner, &caller, cron))
            {
                importing.earlier.entry(key).or_default().push(cron.record.clone());
            }
        }
    });
    let (importing, mut imported) =
        (&importing, Imported { rejected: findings.rejected, ..Imported::default() });
    let mut outcomes = stream::iter(findings.lines)
        .map(|(line, (hosts, place))| async move { (importing.line(line, hosts).await, place) })
        .buffered(AT_ONCE);
    while let Some((outcome, place)) = outcomes.next().await {
        match outcome {
            Ok(Outcome::Created(cron)) => imported.created.push(cron),
            Ok(Outcome::Extended(cron)) => imported.extended.push(cron),
            Ok(Outcome::Unchanged(crons)) => imported.unchanged.extend(crons),
            Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
            Err(error) => imported.rejected.push(RejectedLine { why: error.message, ..place }),
        }
    }
    imported
        .rejected
        .sort_by(|one, other| (&one.host, &one.path, one.line).cmp(&(&other.host, &other.path, other.line)));
    Ok(imported)
}
