//! What it costs to go through other schedulers, and how long the loss of the leader stops crons.

use std::thread::sleep;
use std::time::{Duration, Instant};

use drover_e2e::{Api, Fleet, eventually, signal};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::Bench;
use crate::commands::run;
use crate::report::{Timings, row, seconds};

const ALL: &[usize] = &[0, 1, 2];
const FAILOVERS: usize = 7;
const HERD: usize = 200;

pub fn three_schedulers(_: &Bench) {
    hops();
    failovers();
    herd();
}

fn hops() {
    let mut fleet = Fleet::cluster(0);
    let leader = fleet.await_leader(ALL);
    let [one, other] = [(leader + 1) % 3, (leader + 2) % 3];
    for (name, number) in [("near", leader), ("far", one)] {
        let address = fleet.member(number).address.clone();
        fleet.add(&[name], &["--scheduler", &address]);
    }
    let paths = [
        ("`true`: call and agent on the leader", leader, "near"),
        ("the call on another", one, "near"),
        ("the agent on another", leader, "far"),
        ("each on a different other", other, "far"),
    ];
    // In turns, so that a slow minute of the machine falls on all alike.
    let (apis, mut times) = (paths.map(|(_, number, _)| fleet.api_of(number)), paths.map(|_| Vec::new()));
    for _ in 0..20 {
        for (at, (_, _, host)) in paths.iter().enumerate() {
            times[at].extend(
                (0..50)
                    .map(|_| 1000.0 * seconds(|| run(&apis[at], &Api::shell(host, "true", Value::Null))).0),
            );
        }
    }
    let timings = times.map(Timings::from_iter);
    for ((what, ..), timing) in paths.iter().zip(&timings) {
        row(what, format!("{timing} ({:.2} times the direct one)", timing.median() / timings[0].median()));
    }
}

/// From the signal to the start, on a host, of the first command that the next leader has fired.
fn failovers() {
    const CRONS: usize = 20;
    let mut fleet = Fleet::cluster(3);
    // Splayed over the second, so that the wait for the next slot is not counted as the outage.
    let job = Api::shell("h1", &fleet.here("echo $DROVER_SCHEDULED_AT >> @/fired"), Value::Null);
    for _ in 0..CRONS {
        fleet
            .api
            .post("/crons", json!({"rule": "* * * * * *", "splay_s": 1, "overlap": "allow", "job": job}))
            .ok();
    }
    for (what, stop) in [("kill -9", Signal::SIGKILL), ("a clean stop", Signal::SIGTERM)] {
        let outage = |_| {
            let leader = fleet.await_leader(ALL);
            sleep(Duration::from_millis(6000 + fastrand::u64(..1000)));
            let began = Instant::now();
            signal(fleet.member(leader).pid(), stop);
            fleet.member(leader).exit_code();
            // What the last leader had sent has started by then.
            sleep(Duration::from_millis(30));
            let before = fleet.lines("fired").len();
            eventually("a cron fires", || fleet.lines("fired").len() > before);
            let took = began.elapsed().as_secs_f64();
            fleet.member(leader).respawn();
            took
        };
        let outages: Timings = (0..FAILOVERS).map(outage).collect();
        row(
            &format!("crons run again after {what} of the leader"),
            format!("median {:.2} s, longest {:.2} s", outages.median(), outages.percentile(100)),
        );
    }
}

fn herd() {
    let mut fleet = Fleet::cluster(HERD);
    let leader = fleet.await_leader(ALL);
    let (api, mut slowest) = (fleet.api_of((leader + 1) % 3), 0.0_f64);
    signal(fleet.member(leader).pid(), Signal::SIGTERM);
    fleet.member(leader).exit_code();
    let (took, ()) = seconds(|| {
        eventually("all are back", || {
            let (took, online) = seconds(|| api.list("/hosts?target=is:online").len());
            slowest = slowest.max(took);
            online == HERD
        });
    });
    row(
        &format!("{HERD} agents are back after the leader stops"),
        format!("{took:.2} s; the slowest call meanwhile took {slowest:.2} s"),
    );
}
