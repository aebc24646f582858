//! Thousands of simulated hosts, on one scheduler and on three.

use std::thread::sleep;
use std::time::{Duration, Instant};

use drover_e2e::{Api, Fleet, Postgres, Process};
use serde_json::{Value, json};

use crate::report::{Timings, cpu_seconds, pss_mib, row, seconds};
use crate::{Bench, swarm};

const PINGS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(180);
const IDLE_TIME: Duration = Duration::from_secs(10);

pub fn ten_thousand(bench: &Bench) {
    const HOSTS: usize = 10_000;
    let mut fleet = bench.fleet(0);
    let _swarm = join_and_ping(&fleet, HOSTS);
    let began = Instant::now();
    fleet.restart();
    await_return("all are back after kill -9 and a start", &fleet.api, HOSTS, began);
    row("  the scheduler's processor time", format!("{:.1} s", cpu_seconds(fleet.scheduler.pid())));

    let backup = seconds(|| fleet.cli(&["backup", "saved"]).ok()).0;
    let key = fleet.data().join("master.key");
    let restore = seconds(|| {
        fleet.cli(&["restore", "saved", "--data=restored", "--key-file", &key.to_string_lossy()]).ok()
    })
    .0;
    let mib = |name: &str| fleet.path(name).metadata().expect("it was just made").len() >> 20;
    let sizes = format!("{} MiB, from a database of {} MiB", mib("saved"), mib("restored/drover.db"));
    row("a backup over the API; its restore", format!("{backup:.1} s; {restore:.1} s ({sizes})"));

    let postgres = Postgres::start();
    let words =
        ["migrate", "--data=restored", "--key-file", &key.to_string_lossy(), "--database", &postgres.url()];
    let (took, said) = seconds(|| fleet.cli(&words).ok());
    row("moving that to PostgreSQL", format!("{took:.1} s ({})", said.split('.').next().unwrap_or_default()));
}

pub fn thirty_thousand(_: &Bench) {
    const HOSTS: usize = 30_000;
    let mut fleet = Fleet::cluster(0);
    let leader = fleet.await_leader(&[0, 1, 2]);
    row("the leader, counting from 0", leader);
    let _swarm = join_and_ping(&fleet, HOSTS);
    let began = Instant::now();
    fleet.member(leader).respawn();
    await_return("all are back after kill -9 of the leader", &fleet.api_of((leader + 1) % 3), HOSTS, began);
    row("  the epoch, which each new leader raises from 1", &fleet.api.list("/schedulers")[0]["epoch"]);
}

fn join_and_ping(fleet: &Fleet, hosts: usize) -> Vec<Process> {
    let pids: Vec<u32> = std::iter::once(&fleet.scheduler).chain(&fleet.peers).map(|one| one.pid()).collect();
    let each = |measure: fn(u32) -> f64| pids.iter().map(|pid| measure(*pid)).collect::<Vec<_>>();
    let growth = |measure: fn(u32) -> f64, before: &[f64], times: f64| {
        each(measure).iter().zip(before).map(|(now, before)| (now - before) * times).collect::<Vec<_>>()
    };
    let alone = each(pss_mib);
    let (took, swarm) = seconds(|| swarm::start(fleet, hosts));
    row("they enrol and connect", format!("{took:.1} s"));
    sleep(IDLE_TIME / 2);
    let before = each(cpu_seconds);
    sleep(IDLE_TIME);
    let (idle, per_host) =
        (growth(cpu_seconds, &before, 100.0 / IDLE_TIME.as_secs_f64()), 1024.0 / hosts as f64);
    row(
        "each idle scheduler, PSS",
        format!("{alone:.1?} MiB, and {:.1?} KiB a host", growth(pss_mib, &alone, per_host)),
    );
    row("  its share of a core", format!("{idle:.1?}%"));

    let (ping, command) = (json!({"target": "*", "module": "ping"}), Api::shell("*", "true", Value::Null));
    // The simulated command fails on one host in a thousand.
    for (what, job, succeeding) in [("ping", ping, hosts), ("a command", command, hosts - hosts / 1000)] {
        let (before, mut chained) = (each(cpu_seconds), Vec::new());
        let stored = (0..PINGS).map(|_| {
            let (took, ended) = seconds(|| fleet.api.post("/jobs?wait=120", job.clone()).ok());
            assert!(ended["counts"]["succeeded"].as_u64() >= Some(succeeding as u64), "{}", ended["counts"]);
            chained.push(1000.0 * (took + seconds(|| fleet.api.get("/audit/checkpoint").ok()).0));
            1000.0 * took
        });
        row(&format!("{what} to all, every result and audit entry stored"), stored.collect::<Timings>());
        row("  until those entries are chained too", Timings::from_iter(chained));
        let cpu = growth(cpu_seconds, &before, 1e6 / (PINGS * hosts) as f64);
        row("  each scheduler's processor time", format!("{cpu:.0?} µs a host"));
    }
    swarm
}

fn await_return(what: &str, api: &Api, hosts: usize, began: Instant) {
    let (mut answers, mut refusals) = (Vec::new(), 0);
    loop {
        let (took, reply) = seconds(|| api.get("/host-index?brief=true&target=is:online"));
        answers.push(took * 1000.0);
        refusals += usize::from(reply.status != 200);
        if reply.json()["total"] == hosts {
            break;
        }
        assert!(began.elapsed() < PATIENCE, "not all are back: {}", reply.text());
        sleep(Duration::from_millis(200));
    }
    row(what, format!("{:.1} s", began.elapsed().as_secs_f64()));
    row("  a count of the hosts meanwhile", format!("{}; {refusals} refused", Timings::from_iter(answers)));
}
