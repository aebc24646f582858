//! Three schedulers, three ZooKeeper nodes and 20 agents under work and random faults. `FAULT_SEED` picks the
//! faults, and `FAULT_SECONDS` says for how long at least; every kind is applied once before any comes again.

mod checker;
mod faults;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use drover_e2e::*;
use serde_json::{Value, json};

use self::faults::{KINDS, Rig};
use crate::*;

const HOSTS: usize = 20;
/// Every command starts by appending this line to the file `ran`, and prints its id.
const TRACE: &str = "echo $DROVER_EXECUTION_ID $DROVER_HOST >> @/ran; echo $DROVER_EXECUTION_ID";

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// The path and the body of a request.
fn work(random: &mut fastrand::Rng, trace: &str) -> (&'static str, Value) {
    let mut some = |count| {
        random
            .choose_multiple(1..=HOSTS, count)
            .iter()
            .map(|number| format!("h{number}"))
            .collect::<Vec<_>>()
            .join(",")
    };
    let (few, one) = (some(3), some(1));
    let step = |id: &str, target: &str, needs: &[&str]| json!({"id": id, "target": target, "run": trace, "needs": needs, "deliver_within_s": 600});
    match random.u8(..10) {
        0 => (
            "/queues",
            json!({"steps": [step("a", &one, &[]), step("b", &few, &["a"]), step("c", &one, &["b"])]}),
        ),
        1 => (
            "/jobs",
            Api::shell(
                "*",
                &format!("{trace}; sleep 0.3"),
                json!({"batch": "25%", "max_failures": "100%", "deliver_within_s": 600}),
            ),
        ),
        2 => ("/jobs", Api::shell(&few, &format!("{trace}; seq 9000 >&2"), NONE)),
        3 => ("/jobs?wait=2", Api::shell(&few, &format!("{trace}; exit 1"), NONE)),
        4 | 5 => ("/jobs", Api::shell(&few, &format!("{trace}; sleep {}", random.u8(1..15)), NONE)),
        _ => ("/jobs", Api::shell(&few, trace, NONE)),
    }
}

/// Repeats each request under one key, at any scheduler, until one accepts it. Returns the ids of the work.
fn submit(apis: &[Api], mut random: fastrand::Rng, trace: &str, is_over: &AtomicBool) -> Vec<String> {
    let mut accepted = Vec::new();
    while !is_over.load(Ordering::Relaxed) {
        let ((path, body), key) = (work(&mut random, trace), random.u64(..).to_string());
        eventually("the work is accepted", || {
            let reply = apis[fastrand::usize(..apis.len())].with_header("idempotency-key", &key).try_send(
                "POST",
                path,
                &body.to_string(),
            );
            // A scheduler that was frozen between a connection and its request answers 408.
            let reply = reply.ok().filter(|reply| ![408, 503].contains(&reply.status));
            reply.map(|reply| accepted.push(id(&reply.ok()).to_owned())).is_some()
        });
        sleep_s(0.5);
    }
    accepted
}

#[test]
fn promises_hold_under_random_faults() {
    let (seed, seconds) = (setting("FAULT_SEED", 1), setting("FAULT_SECONDS", 0));
    let (mut random, mut rig) = (fastrand::Rng::with_seed(seed), Rig::start(HOSTS));
    let (apis, trace): (Vec<Api>, _) =
        (rig.fleet.members().map(|number| rig.fleet.api_of(number)).collect(), rig.fleet.here(TRACE));
    let crons = [("h1,h2", "scheduler"), ("h3", "scheduler"), ("h4,h5", "agent")].map(|(target, mode)| {
        id(&apis[0]
            .post("/crons", crons::cron(&rig.fleet, target, TRACE, json!({"mode": mode, "overlap": "allow"})))
            .ok())
        .to_owned()
    });
    let (began, is_over) = (Instant::now(), AtomicBool::new(false));
    let accepted: Vec<String> = std::thread::scope(|scope| {
        let submitters = [random.fork(), random.fork()]
            .map(|random| scope.spawn(|| submit(&apis, random, &trace, &is_over)));
        let applied = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            while rig.counts.is_empty() || began.elapsed().as_secs() < seconds {
                let mut kinds = KINDS;
                random.shuffle(&mut kinds);
                // Some come two at a time.
                let mut rest = &kinds[..];
                while !rest.is_empty() {
                    let now;
                    (now, rest) = rest.split_at(random.usize(1..=2).min(rest.len()));
                    rig.apply(now, &mut random);
                }
            }
        }));
        is_over.store(true, Ordering::Relaxed);
        applied.unwrap();
        submitters.into_iter().flat_map(|submitter| submitter.join().unwrap()).collect()
    });
    let took_s = began.elapsed().as_secs();
    rig.settle();
    let counts = checker::check(&rig.fleet, &accepted, &crons);
    println!("seed {seed}, {took_s} s\nfaults: {:?}\n{counts}", rig.counts);
}
