//! 10,000 simulated hosts on one scheduler.

use std::time::{Duration, Instant};

use drover_e2e::memory_kib;
use serde_json::json;

use crate::commands::run;
use crate::report::{Timings, row, seconds};
use crate::{Bench, swarm};

const HOSTS: usize = 10_000;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn ten_thousand(bench: &Bench) {
    let mut fleet = bench.fleet(0);
    let kib = |pid: u32| memory_kib(pid, "smaps_rollup", "Pss");
    let (alone, token) = (kib(fleet.scheduler.pid()), fleet.join_token(json!({"uses": HOSTS})));
    let (took, _swarm) = seconds(|| swarm::start(&token, HOSTS).expect("the hosts join"));
    row("they enrol and connect", format!("{took:.1} s"));
    std::thread::sleep(Duration::from_secs(6));
    let each = (kib(fleet.scheduler.pid()) - alone) as f64 / HOSTS as f64;
    row(
        "the idle scheduler, PSS",
        format!("{:.1} MiB, and {each:.1} KiB for each agent", alone as f64 / 1024.0),
    );
    let ping = json!({"target": "*", "module": "ping"});
    row("ping to all, every result stored", Timings::of(10, || assert_eq!(run(&fleet.api, &ping), HOSTS)));
    row("a page of 1,000 hosts", Timings::of(20, || fleet.api.get("/hosts?limit=1000").body.len()));

    let began = Instant::now();
    fleet.restart();
    let (mut answers, mut online) = (Vec::new(), 0);
    while online < HOSTS as u64 {
        assert!(began.elapsed() < PATIENCE, "only {online} are back");
        let (took, versions) = seconds(|| fleet.api.get("/versions").ok());
        answers.push(took * 1000.0);
        online = versions["agents"][0]["online"].as_u64().expect("a count");
        std::thread::sleep(Duration::from_millis(100));
    }
    row("all are back after kill -9 and a start", format!("{:.1} s", began.elapsed().as_secs_f64()));
    row("a count of the hosts meanwhile", answers.into_iter().collect::<Timings>());

    let backup = seconds(|| fleet.cli(&["backup", "saved"]).ok()).0;
    let key = fleet.data().join("master.key");
    let restore = seconds(|| {
        fleet.cli(&["restore", "saved", "--data=restored", "--key-file", &key.to_string_lossy()]).ok()
    })
    .0;
    let mib = |name: &str| fleet.path(name).metadata().expect("it was just made").len() >> 20;
    let sizes = format!("{} MiB, from a database of {} MiB", mib("saved"), mib("restored/drover.db"));
    row("a backup over the API; its restore", format!("{backup:.1} s; {restore:.1} s ({sizes})"));
}
