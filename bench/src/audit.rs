//! Searching and proving a large audit log.

use drover_e2e::{Api, Fleet};
use serde_json::{Value, json};

use crate::Bench;
use crate::commands::{clients, run};
use crate::report::{Timings, rate, row, seconds};

const ENTRIES: u64 = 1_000_000;

fn length(fleet: &Fleet) -> u64 {
    fleet.api.get("/audit/checkpoint").ok()["seq"].as_u64().expect("a number")
}

pub fn million_entries(bench: &Bench) {
    let mut fleet = bench.fleet(50);
    fleet.add(&["rare"], &[]);
    let ann = fleet.user("ann", &[json!({"role": "operator", "hosts": "*", "run_as": ["*"]})]);
    let auditor = fleet.user("auditor", &[json!({"role": "auditor", "hosts": "h7,rare"})]);
    run(&ann, &Api::shell("rare", "echo restart nginx", Value::Null));
    let (clients, ping) = (clients(&fleet, 8), json!({"target": "h*", "module": "ping"}));
    let (filling, times) = seconds(|| {
        let mut times = Vec::new();
        while length(&fleet) < ENTRIES {
            rate(clients.len(), 3, |at| run(&clients[at], &ping));
            times.push(ann.run("h7", "false", Value::Null)["ended_at"].as_str().expect("a time").to_owned());
        }
        times
    });
    let entries = length(&fleet);
    row("entries, made by pings to 50 agents", format!("{entries} at {:.0}/s", entries as f64 / filling));

    let (since, until) = (&times[times.len() / 3], &times[times.len() / 2]);
    let page = |what: &str, api: &Api, path: &str| {
        let items = api.get(path).ok()["items"].as_array().expect("a page").len();
        row(&format!("{what} ({items} items)"), Timings::of(20, || api.get(path).ok()));
    };
    for (what, query) in [
        ("no filter", ""),
        ("a common host", "host=h7"),
        ("a rare host", "host=rare"),
        ("a rare actor", "actor=ann"),
        ("a rare word", "text=nginx"),
        ("a common word and a rare outcome", "text=h7&outcome=failed"),
        ("two common terms that never meet", "action=job.create&outcome=succeeded"),
        (
            "a host, an action and a period",
            &format!("host=h7&action=execution.end&since={since}&until={until}"),
        ),
    ] {
        page(what, &fleet.api, &format!("/audit?{query}"));
    }
    page("as an auditor of two hosts", &auditor, "/audit?action=execution.end");
    page("the same, for what they may not see", &auditor, "/audit?action=job.create&actor=admin");

    let show = |what: &str, (seconds, _): (f64, String)| {
        row(what, format!("{:.0} entries/s", entries as f64 / seconds))
    };
    show("verify in the database", seconds(|| fleet.cli(&["audit", "verify"]).ok()));
    let export = std::fs::File::create(fleet.path("export")).expect("a temporary file");
    let exporting =
        || fleet.drover(&["audit", "export"]).stdout(export).status().expect("it starts").to_string();
    show("export", seconds(exporting));
    show("verify the export", seconds(|| fleet.cli(&["audit", "verify", "--file", "export"]).ok()));
}
