//! Holds what the commands wrote, what the API reports and the audit log against promises 1 to 6.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use drover_e2e::*;
use serde_json::{Value, json};

use crate::crons::ms;
use crate::*;

/// Each says which promise it breaks.
#[derive(Default)]
struct Breaches(BTreeMap<&'static str, Vec<String>>);

impl Breaches {
    fn unless(&mut self, holds: bool, promise: &'static str, about: impl ToString) {
        self.0.entry(promise).or_default().extend((!holds).then(|| about.to_string()));
    }

    fn fail_on_any(&self) {
        let found = self.0.iter().filter_map(|(promise, cases)| {
            Some(format!("\n{promise}: {} times, as in {}", cases.len(), cases.first()?))
        });
        let found: String = found.collect();
        assert!(found.is_empty(), "BROKEN:{found}");
    }
}

fn tally<'a>(items: impl IntoIterator<Item = &'a Value>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    items.into_iter().for_each(|item| *counts.entry(item["state"].as_str().unwrap()).or_default() += 1);
    counts
}

/// Returns the counts of what it has checked.
pub fn check(fleet: &Fleet, accepted: &[String], crons: &[String]) -> String {
    let (api, mut breaches) = (&fleet.api, Breaches::default());
    // First what needs no settled cluster, since one that has broken these may never settle.
    let lines = fleet.lines("ran");
    check_once_each(&lines, &api.list("/jobs"), &mut breaches);
    breaches.fail_on_any();

    fleet.await_leader(&[0, 1, 2]);
    fleet.await_registered();
    crons
        .iter()
        .for_each(|cron| _ = api.send("PATCH", &format!("/crons/{cron}"), json!({"paused": true})).ok());
    sleep_s(3.0);
    eventually("all work has ended", || {
        ["/queues", "/jobs"].iter().all(|path| api.list(&format!("{path}?state=running")).is_empty())
    });
    let (lines, jobs, queues) = (fleet.lines("ran"), api.list("/jobs"), api.list("/queues"));
    check_once_each(&lines, &jobs, &mut breaches);
    let executions: Vec<Value> =
        jobs.iter().flat_map(|job| api.list(&format!("/jobs/{}/executions", id(job)))).collect();
    check_results(api, &lines, &jobs, &executions, &mut breaches);

    let submitted =
        jobs.iter().filter(|job| job["cron_id"].is_null() && job["queue_id"].is_null()).chain(&queues);
    let (submitted, accepted): (BTreeSet<&str>, BTreeSet<&str>) =
        (submitted.map(id).collect(), accepted.iter().map(|id| &**id).collect());
    submitted.symmetric_difference(&accepted).for_each(|id| {
        breaches.unless(false, "1: work is recorded once for each request that was accepted", id)
    });
    check_queues(api, &lines, &queues, &mut breaches);
    let runs: Vec<Value> =
        crons.iter().flat_map(|cron| check_cron(api, cron, &jobs, &mut breaches)).collect();
    breaches.unless(
        api.post("/audit/verify", NONE).ok()["ok"] == true,
        "1: the audit chain verifies",
        "it does not",
    );
    breaches.fail_on_any();

    let (states, epoch) = (tally(&executions), &api.list("/schedulers")[0]["epoch"]);
    assert!(states["succeeded"] > executions.len() / 2 && tally(&runs).contains_key("missed"));
    let entries = &api.get("/audit/checkpoint").ok()["seq"];
    format!(
        "jobs: {}, executions: {states:?}\nqueues: {:?}, cron runs: {:?}\naudit entries: {entries}, epoch: {epoch}",
        jobs.len(),
        tally(&queues),
        tally(&runs)
    )
}

fn check_once_each(lines: &[String], jobs: &[Value], breaches: &mut Breaches) {
    let (mut ran, mut slots) = (BTreeSet::new(), BTreeSet::new());
    lines.iter().for_each(|line| breaches.unless(ran.insert(line), "2: nothing runs twice", line));
    for job in jobs.iter().filter(|job| job["cron_id"].is_string()) {
        let slot = format!("{} {} {}", job["cron_id"], job["scheduled_at"], job["target"]);
        breaches.unless(slots.insert(slot.clone()), "6: a slot fires once", slot);
    }
}

fn check_results(api: &Api, lines: &[String], jobs: &[Value], executions: &[Value], breaches: &mut Breaches) {
    let mut ran: HashMap<&str, &str> = lines.iter().filter_map(|line| line.split_once(' ')).collect();
    let mut created: HashMap<String, usize> = HashMap::new();
    api.list("/audit?action=job.create&outcome=ok")
        .iter()
        .for_each(|entry| *created.entry(entry["job_id"].to_string()).or_default() += 1);
    jobs.iter().for_each(|job| {
        breaches.unless(
            created.get(&job["id"].to_string()) == Some(&1),
            "1: a job has one audit entry",
            id(job),
        )
    });
    let mut audited: HashMap<String, Vec<Value>> = HashMap::new();
    for entry in api.list("/audit?action=execution.end") {
        audited
            .entry(format!("{} {}", entry["job_id"], entry["host"]))
            .or_default()
            .push(entry["outcome"].clone());
    }
    let commands: HashMap<&str, &str> =
        jobs.iter().map(|job| (id(job), job["summary"].as_str().unwrap())).collect();
    for execution in executions {
        let (state, command) =
            (execution["state"].as_str().unwrap(), commands[execution["job_id"].as_str().unwrap()]);
        let brief =
            json!({"id": execution["id"], "state": state, "error": execution["error"], "command": command});
        match ran.remove(id(execution)) {
            Some(host) => {
                let stderr_lines = execution["stderr"].as_str().unwrap().lines().count();
                let is_whole = execution["stdout"] == format!("{}\n", id(execution))
                    && stderr_lines == if command.ends_with(">&2") { 9000 } else { 0 };
                breaches.unless(is_whole && execution["host"] == host, "3: no result is lost", &brief);
                breaches.unless(
                    state == if command.ends_with("exit 1") { "failed" } else { "succeeded" },
                    "5: an outage fails no command",
                    &brief,
                );
            }
            None => breaches.unless(state == "unreachable", "4: what did not run is reported so", &brief),
        }
        // Newest first. Only `lost` is ever replaced.
        let outcomes =
            audited.remove(&format!("{} {}", execution["job_id"], execution["host"])).unwrap_or_default();
        let is_told = outcomes
            .split_first()
            .is_some_and(|(last, earlier)| last == state && earlier.iter().all(|outcome| outcome == "lost"));
        breaches.unless(is_told, "4: the audit log has each final state once", &brief);
    }
    ran.keys().for_each(|id| breaches.unless(false, "1: nothing runs unrecorded", id));
}

fn check_queues(api: &Api, lines: &[String], queues: &[Value], breaches: &mut Breaches) {
    let mut places: HashMap<&str, Vec<usize>> = HashMap::new();
    lines
        .iter()
        .enumerate()
        .for_each(|(at, line)| places.entry(line.split('.').next().unwrap()).or_default().push(at));
    for queue in queues.iter().map(|queue| api.get(&format!("/queues/{}", id(queue))).ok()) {
        let jobs: Vec<&str> = queue["steps"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|step| step["job_ids"].as_array().unwrap())
            .filter_map(Value::as_str)
            .collect();
        breaches.unless(
            queue["state"] == "succeeded" && jobs.len() == 3,
            "5: a queue goes on to its end, with one job a step",
            id(&queue),
        );
        breaches.unless(
            jobs.iter().filter_map(|job| places.get(job)).flatten().is_sorted(),
            "2: steps run in their order",
            id(&queue),
        );
    }
}

/// Returns its runs.
fn check_cron(api: &Api, cron: &str, jobs: &[Value], breaches: &mut Breaches) -> Vec<Value> {
    let (runs, mut by_host) = (api.list(&format!("/crons/{cron}/runs")), BTreeMap::<String, Vec<i64>>::new());
    runs.iter()
        .for_each(|run| by_host.entry(run["host"].to_string()).or_default().push(ms(&run["scheduled_at"])));
    for pair in by_host.values().flat_map(|slots| slots.windows(2)) {
        breaches.unless(
            pair[0] - pair[1] == 1000,
            "6: every slot has a run, if only a missed one",
            format!("{cron} {pair:?}"),
        );
    }
    let with_runs: BTreeSet<&str> = runs.iter().filter_map(|run| run["job_id"].as_str()).collect();
    let fired: BTreeSet<&str> = jobs.iter().filter(|job| job["cron_id"] == cron).map(id).collect();
    with_runs
        .symmetric_difference(&fired)
        .for_each(|job| breaches.unless(false, "6: each job of a cron is its slot's run", job));
    runs
}
