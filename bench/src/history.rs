//! Every list and view, and the common changes, on a small installation and on one a hundred times its size.

use std::cell::Cell;

use drover_e2e::{Api, Fleet, proc_field};
use serde_json::{Value, json};

use crate::commands::{in_parallel, run};
use crate::report::{Timings, row, seconds};
use crate::thrift::{GetCron, GetQueue, Thrift};
use crate::{Bench, swarm};

/// `WIDE` stands for the id of a job on every host, and `QUEUE` for that of a queue.
const READS: &str = "/me /activity /cluster /schedulers /versions /settings
    /hosts /hosts?limit=1000 /hosts?target=db-*9 /hosts?mismatched=true /hosts/web-00003 /hosts/web-00003/config
    /host-index /host-index?brief=true
    /jobs /jobs?limit=1000 /jobs?state=cancelled /jobs?owner=early /jobs?host=h1 /jobs?host=web-00003
    /jobs?host=web-00003&state=failed /jobs?owner=admin&state=cancelled
    /jobs/WIDE /jobs/WIDE/executions /jobs/WIDE/executions?limit=1000 /jobs/WIDE/executions?state=failed
    /jobs/WIDE/outcomes /jobs/WIDE/executions/web-00003/stdout
    /queues /queues?state=failed /queues?name=none /queues?waiting=true /queues/QUEUE /queue-definitions
    /crons /crons?troubled=true /crons?target=web-00003 /crons/c3 /crons/c3/runs /crons/c3/hosts
    /audit /audit?host=web-00003 /audit?job_id=WIDE /audit?actor=early
    /users /groups /grants /tokens /roles /secrets /modules /host-configs /webhooks /releases //metrics";

const QUERIES: [&str; 5] = [
    "hosts { nodes { name online labels } }",
    "jobs { nodes { id state counts } }",
    "executions(id: \"WIDE\") { nodes { host state stdout } }",
    "queues { nodes { id state } }",
    "crons { nodes { id state } }",
];

const COMMANDS: [&str; 7] =
    ["hosts", "job list", "job show WIDE", "queue list", "cron list", "audit list", "run h1 -- true"];

struct Installation {
    fleet: Fleet,
    /// The admin, an operator of a third of the hosts, and one of two hosts.
    readers: [Api; 3],
    wide: String,
    queue: String,
    _swarm: Vec<drover_e2e::Process>,
}

impl Installation {
    /// It has a hundred executions for each host.
    fn new(bench: &Bench, hosts: usize) -> Self {
        let fleet = bench.fleet(1);
        let _swarm = swarm::start(&fleet, hosts);
        let operator = |name: &str, hosts: &str| {
            fleet.user(name, &[json!({"role": "operator", "hosts": hosts, "run_as": ["*"]})])
        };
        run(&operator("early", "h1"), &Api::shell("h1", "true", Value::Null));
        let readers = [fleet.api.clone(), operator("third", "web-*"), operator("two", "h1,web-00003")];
        let on_one = |number: usize| Api::shell(&swarm::name(number % hosts), "true", Value::Null);
        in_parallel(&fleet, hosts / 10, |api, number| {
            operator(&format!("user{number}"), &swarm::name(number));
            let secret = json!({"value": "a secret value", "hosts": swarm::name(number)});
            api.send("PUT", &format!("/secrets/S{number}"), secret).ok();
            api.send("PUT", &format!("/queue-definitions/q{number}"), queue(&swarm::name(number))).ok();
        });
        in_parallel(&fleet, hosts, |api, number| {
            api.post(
                "/crons",
                json!({"name": format!("c{number}"), "rule": "@yearly", "job": on_one(number)}),
            )
            .ok();
            api.post("/queues?wait=60", queue(&swarm::name(number))).ok();
        });
        in_parallel(&fleet, 20 * hosts, |api, number| _ = api.post("/jobs?wait=60", on_one(number)).ok());
        let everywhere = Api::shell("web-*,db-*,cache-*", "true", Value::Null);
        let id = |made: Value| made["id"].as_str().expect("an id").to_owned();
        let ids: Vec<String> =
            (0..40).map(|_| id(fleet.api.post("/jobs?wait=120", everywhere.clone()).ok())).collect();
        let wide_queue = json!({"steps": [{"id": "all", "target": everywhere["target"], "run": "true"}]});
        (0..30).for_each(|_| _ = fleet.api.post("/queues?wait=120", wide_queue.clone()).ok());
        let queue = id(fleet.api.post("/queues?wait=60", queue("web-00003")).ok());
        fleet.api.get("/audit/checkpoint").ok();
        Self { fleet, readers, wide: ids[0].clone(), queue, _swarm }
    }

    fn fill_in(&self, text: &str) -> String {
        text.replace("WIDE", &self.wide).replace("QUEUE", &self.queue)
    }

    /// Each figure with what it is of.
    fn measure(&self) -> Vec<(String, String)> {
        let Self { fleet, readers, .. } = self;
        let time = |work: &dyn Fn()| format!("{:7.1}", Timings::of(5, work).median());
        let disk_mib = || proc_field(fleet.scheduler.pid(), "io", "read_bytes") as f64 / f64::from(1 << 20);
        let mut figures = Vec::new();
        for read in READS.split_whitespace() {
            let path = self.fill_in(read);
            let before = disk_mib();
            let firsts = readers.each_ref().map(|api| seconds(|| api.get(&path).status));
            assert_eq!(firsts[0].1, 200, "{path}");
            let read_mib = disk_mib() - before;
            let by = |(api, (_, status)): (&Api, (f64, u16))| match status {
                200 => time(&|| _ = api.get(&path)),
                _ => format!("{:>7}", "-"),
            };
            let slowest = firsts.iter().map(|(took, _)| 1000.0 * took).fold(0.0, f64::max);
            figures.push((
                read.into(),
                format!(
                    "{}{slowest:7.1}{read_mib:7.1}",
                    readers.iter().zip(firsts).map(by).collect::<String>()
                ),
            ));
        }
        let mut add = |what: &str, work: &dyn Fn()| figures.push((what.into(), format!("{:35}", time(work))));
        for query in QUERIES {
            let text = format!("{{ {} }}", self.fill_in(query));
            add(query, &|| assert_eq!(fleet.api.graphql(&text)["errors"], Value::Null));
        }
        for command in COMMANDS {
            let line = self.fill_in(command);
            let words: Vec<&str> = line.split(' ').collect();
            add(&format!("drover {command}"), &|| assert!(fleet.cli(&words).code < 2, "{line}"));
        }
        let thrift = Thrift::connect(fleet);
        add("Thrift instructionTransit", &|| thrift.run("h1", "true"));
        add("Thrift getQueue", &|| _ = thrift.call::<GetQueue>(&self.queue));
        add("Thrift getCron", &|| _ = thrift.call::<GetCron>(&"web-00003".into()));
        let (on_h1, count) = (Api::shell("h1", "true", Value::Null), Cell::new(0));
        for (method, path, body) in [
            ("POST", "/jobs?wait=60", on_h1.clone()),
            ("POST", "/job-preview", Api::shell("*", "true", Value::Null)),
            ("POST", "/queues?wait=60", queue("h1")),
            ("POST", "/crons", json!({"rule": "@yearly", "job": on_h1})),
            ("POST", "/crons/c3/run", json!({})),
            ("PATCH", "/hosts/h1", json!({"labels": {"turn": "NEW"}})),
            ("POST", "/users", json!({"name": "NEW"})),
            ("POST", "/grants", json!({"user": "early", "role": "viewer", "hosts": "NEW-*"})),
            ("POST", "/tokens", json!({"user": "early"})),
            ("PUT", "/secrets/NEW", json!({"value": "a secret value", "hosts": "h1"})),
            ("PUT", "/queue-definitions/NEW", queue("h1")),
        ] {
            add(&format!("{method} {path}"), &|| {
                let new = format!("N{}", count.replace(count.get() + 1));
                let reply = fleet.api.try_send(
                    method,
                    &path.replace("NEW", &new),
                    &body.to_string().replace("NEW", &new),
                );
                reply.expect("the scheduler answers").ok();
            });
        }
        figures
    }
}

fn queue(host: &str) -> Value {
    json!({"steps": (0..10).map(|at| json!({"id": format!("s{at}"), "target": host, "run": "true"})).collect::<Value>()})
}

pub fn million_executions(bench: &Bench) {
    let small = Installation::new(bench, 100).measure();
    let (took, large) = seconds(|| Installation::new(bench, 10_000));
    row("making a million executions on 10,000 hosts", format!("{took:.0} s"));
    row(
        "median ms as the admin, of a third, of two; the slowest first call; MiB that the first calls read from disk",
        "",
    );
    row("", format!("{:>35} |{:>35}", "100 hosts", "10,000 hosts"));
    for ((what, small), (_, large)) in small.iter().zip(large.measure()) {
        row(what, format!("{small} |{large}"));
    }
}
