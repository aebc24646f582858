//! How late crons start when there are many of them.

use std::time::Duration;

use drover_e2e::Api;
use serde_json::{Value, json};

use crate::Bench;
use crate::commands::in_parallel;
use crate::report::{Timings, row, seconds};

const CRONS: usize = 10_000;
const HOSTS: usize = 10;
const DUE_EACH_SECOND: usize = 100;
const MEASURED_S: u64 = 30;

fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

fn ms(time: &Value) -> i64 {
    chrono::DateTime::parse_from_rfc3339(time.as_str().expect("a time")).expect("RFC 3339").timestamp_millis()
}

/// The first 6,000 fire once a minute, 100 in each second of it. The rest are yearly.
fn cron(number: usize, mode: &str) -> Value {
    let second = number / DUE_EACH_SECOND;
    let rule = if second < 60 { format!("{second} * * * * *") } else { "@yearly".into() };
    json!({"rule": rule, "mode": mode, "job": Api::shell(&format!("h{}", number % HOSTS + 1), "true", Value::Null)})
}

pub fn ten_thousand(bench: &Bench) {
    for mode in ["scheduler", "agent"] {
        let fleet = bench.fleet(HOSTS);
        let (creating, ()) = seconds(|| {
            in_parallel(&fleet, CRONS, |api, number| _ = api.post("/crons", cron(number, mode)).ok())
        });
        row(&format!("{mode} mode: making {CRONS} crons"), format!("{:.0}/s", CRONS as f64 / creating));
        let first_ms = (now_ms() / 1000 + 3) * 1000;
        let measured = first_ms..first_ms + MEASURED_S as i64 * 1000;
        std::thread::sleep(Duration::from_secs(MEASURED_S + 5));
        row("  a page of crons", Timings::of(20, || fleet.api.get("/crons").ok()));
        let jobs =
            fleet.api.list("/jobs").into_iter().filter(|job| measured.contains(&ms(&job["scheduled_at"])));
        let delay = |job: Value| {
            let execution = &fleet.api.job(job["id"].as_str().expect("an id"))["executions"]["items"][0];
            (ms(&execution["started_at"]) - ms(&job["scheduled_at"])) as f64
        };
        let delays: Vec<f64> = jobs.map(delay).collect();
        let (started, due) = (delays.len(), DUE_EACH_SECOND * MEASURED_S as usize);
        row(&format!("  from slot to process ({started} of {due} ran)"), Timings::from_iter(delays));
    }
}
