//! Several schedulers as one, while all is well.

use std::collections::BTreeMap;

use drover_e2e::*;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use serde_json::{Value, json};

use crate::*;

/// Enrols a host that dials only this scheduler.
pub fn pin(fleet: &mut Fleet, name: &str, number: usize) {
    let address = fleet.member(number).address.clone();
    fleet.add(&[name], &["--scheduler", &address]);
}

/// How many agents each scheduler says that it has, by its number.
fn spread(fleet: &Fleet) -> BTreeMap<usize, u64> {
    fleet
        .api
        .list("/schedulers")
        .iter()
        .map(|one| (fleet.number_of(one), one["agents"].as_u64().unwrap()))
        .collect()
}

fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[test]
fn any_scheduler_takes_any_call_for_an_agent_on_any_other() {
    let mut fleet = Fleet::cluster(0);
    fleet.members().for_each(|number| pin(&mut fleet, &format!("h{number}"), number));
    eventually("each has its agent", || spread(&fleet) == [(0, 1), (1, 1), (2, 1)].into());
    for number in fleet.members() {
        let job =
            fleet.api_of(number).post("/jobs?wait=60", Api::shell("*", "echo -n $DROVER_HOST", NONE)).ok();
        assert_eq!(column(job["executions"]["items"].as_array().unwrap(), "stdout"), "h0 h1 h2");
    }

    // Watched on one scheduler, started on another, and run on a third's agent.
    let mut events = fleet.api.events("/events?kind=execution");
    let job = fleet.api_of(1).start("h2", &fleet.here(&format!("echo early; {}", gate("go"))), NONE);
    assert_eq!(events.find(|event| event["job_id"] == job).unwrap()["state"], "running");
    assert_eq!(fleet.api.events(&format!("/jobs/{job}/output")).next().unwrap()["base64"], "ZWFybHkK");
    open(&fleet, "go");
    assert_eq!(events.find(|event| event["job_id"] == job).unwrap()["state"], "succeeded");
    let nested = fleet.api.graphql(&format!(
        r#"{{ executions(id: "{job}") {{ nodes {{ job {{ state }} hostDetails {{ name }} }} }} }}"#
    ));
    assert_eq!(
        nested["data"]["executions"]["nodes"],
        json!([{"job": {"state": "SUCCEEDED"}, "hostDetails": {"name": "h2"}}])
    );

    // Large output is stored by the agent's own scheduler, and a short stdout beside it still reaches later steps.
    let steps = json!([
        {"id": "a", "target": "h2", "run": "seq 300000"},
        {"id": "b", "target": "h2", "run": "echo short; seq 50000 >&2"},
        {"id": "c", "target": "h0", "needs": ["b"], "run": "echo -n $DROVER_STEP_B_STDOUT"},
    ]);
    let queue = fleet.api.post("/queues?wait=60", json!({"steps": steps})).ok();
    let job_of = |step: usize| queue["steps"][step]["job_id"].as_str().unwrap();
    assert_eq!(fleet.api.job(job_of(2))["executions"]["items"][0]["stdout"], "short");
    let same_on_the_leader = fleet.api.run("h1", "seq 300000", NONE);
    assert_eq!(fleet.api.job(job_of(0))["executions"]["items"][0]["stdout"], same_on_the_leader["stdout"]);
    for (step, stream) in [(0, "stdout"), (1, "stdout"), (1, "stderr")] {
        let bytes = fleet.api.get(&format!("/jobs/{}/executions/h2/{stream}", job_of(step))).body;
        let entry = &fleet.api.list(&format!("/audit?action=execution.end&job_id={}", job_of(step)))[0];
        assert!(bytes.len() > 5 && entry["details"][format!("{stream}_sha256")] == sha256(&bytes), "{entry}");
    }

    std::fs::write(fleet.path("sent"), "x".repeat(3_000_000)).unwrap();
    fleet.cli(&["put", "h2", "sent", &fleet.here("@/arrived")]).ok();
    fleet.cli(&["get", "h0", &fleet.here("@/arrived"), "back"]).ok();
    assert_eq!(std::fs::read(fleet.path("back/h0/arrived")).unwrap().len(), 3_000_000);

    // A Processor is a child of the scheduler that runs it.
    modules::publish(
        &fleet,
        "m",
        "shell",
        "",
        &[("worker.sh", "true"), ("processor.sh", r#"echo "{\"record\": {\"pid\": $PPID}}""#)],
    );
    for number in fleet.members() {
        assert_eq!(modules::call(&fleet.api, &format!("h{number}"), "m", NONE)["state"], "succeeded");
        assert_eq!(fleet.api.list("/modules/m/records")[0]["data"]["pid"], fleet.member(number).pid());
    }

    // Refusals that one scheduler records are chained by another.
    fleet.user("nobody", &[]).get("/hosts").refused(403, "view");
    assert_eq!(fleet.api_of(2).list("/audit?actor=nobody").len(), 1);
    assert!(fleet.cli(&["audit", "verify"]).ok().starts_with("OK"));
}

#[test]
fn what_is_revoked_through_one_scheduler_is_refused_by_all() {
    let mut fleet = Fleet::cluster(0);
    pin(&mut fleet, "h1", 2);
    let user = fleet.user("ada", &operator("*"));
    let everywhere = |fleet: &Fleet, call: &dyn Fn(&Api) -> Reply| -> Vec<u16> {
        let as_user =
            |number| Api::new(&fleet.api_of(number).url).with_header("authorization", &user.headers[0].1);
        fleet.members().map(|number| call(&as_user(number)).status).collect()
    };
    let run = |api: &Api| api.post("/jobs?wait=60", Api::shell("h1", "true", NONE));
    assert_eq!(everywhere(&fleet, &run), [200; 3]);
    fleet.api.send("DELETE", &format!("/grants/{}", id(&fleet.api.list("/grants?user=ada")[0])), NONE).ok();
    assert_eq!(everywhere(&fleet, &run), [403; 3]);

    // One that was frozen at the time has not been told.
    signal(fleet.member(2).pid(), SIGSTOP);
    fleet.api.send("DELETE", &format!("/tokens/{}", id(&fleet.api.list("/tokens?user=ada")[0])), NONE).ok();
    sleep_s(1.0);
    signal(fleet.member(2).pid(), SIGCONT);
    assert_eq!(everywhere(&fleet, &|api| api.get("/me")), [401; 3]);

    fleet.await_registered();
    fleet.api.post("/hosts/h1/revoke", NONE).ok();
    assert_eq!(fleet.api_of(2).run("h1", "true", NONE)["state"], "unreachable");
    assert_eq!(fleet.agents[0].process.exit_code(), Some(2));
}

#[test]
fn agents_spread_leave_a_drained_or_dead_scheduler_and_come_back() {
    const HOSTS: u64 = 36;
    let mut fleet = Fleet::cluster(HOSTS as usize);
    let await_spread = |fleet: &Fleet, over: &[usize]| {
        eventually(&format!("the agents are on {over:?}"), || {
            let spread = spread(fleet);
            spread.values().sum::<u64>() == HOSTS
                && spread.iter().all(|(number, agents)| (*agents > 0) == over.contains(number))
        });
    };
    await_spread(&fleet, &[0, 1, 2]);
    let job = fleet.api.start(
        "*",
        &fleet.here(&format!("echo $DROVER_HOST >> @/ran; {}", gate("go").replace("0.05", "1"))),
        NONE,
    );

    let addresses: Vec<String> = fleet.members().map(|number| fleet.member(number).address.clone()).collect();
    fleet.cli(&["drain", &addresses[1]]).ok();
    await_spread(&fleet, &[0, 2]);
    let is_handed_over = |one: &Value| one["leader"] == true && one["draining"] == false;
    eventually("another leads", || fleet.api.list("/schedulers").iter().any(is_handed_over));
    fleet.api_of(1).get("//readyz").refused(503, "draining");
    assert_eq!(fleet.api_of(1).job(&job)["total"], HOSTS);

    fleet.member(2).kill();
    await_spread(&fleet, &[0]);
    assert!(fleet.cli(&["drain", &addresses[0]]).stderr.contains("no other scheduler is ready"));
    assert_eq!(fleet.api.get("/cluster").ok()["silent"], json!([addresses[2]]));

    // The last one alive takes them, though it is drained.
    fleet.member(0).kill();
    fleet.api = fleet.api_of(fleet.await_leader(&[1]));
    await_spread(&fleet, &[1]);
    fleet.cli(&["drain", &addresses[1], "--undo"]).ok();
    [0, 2].into_iter().for_each(|number| fleet.member(number).respawn());
    await_spread(&fleet, &[0, 1, 2]);

    open(&fleet, "go");
    assert_eq!(fleet.api.wait(&job)["counts"], json!({"succeeded": HOSTS}));
    assert_eq!(fleet.lines("ran").len() as u64, HOSTS);
}

#[test]
fn a_standalone_scheduler_becomes_a_cluster_with_all_that_it_had() {
    let (mut fleet, postgres, zookeeper) = (Fleet::of(2), Postgres::start(), ZooKeeper::running());
    let ada = fleet.user("ada", &operator("h1"));
    fleet.api.run("*", "seq 100000", NONE);
    modules::publish(
        &fleet,
        "m",
        "shell",
        "",
        &[("worker.sh", "echo from m"), ("processor.sh", r#"echo '{"record": {}}'"#)],
    );
    modules::call(&fleet.api, "h1", "m", NONE);
    fleet.api.post("/queues?wait=60", json!({"steps": [{"id": "a", "target": "h1", "run": "true"}]})).ok();
    fleet.api.post("/crons", crons::cron(&fleet, "h1", "true", json!({"rule": "@yearly"}))).ok();
    let running =
        fleet.api.start("h2", &fleet.here(&format!("echo ran >> @/ran; {}; echo done", gate("go"))), NONE);
    fleet.await_states(&running, "running");
    let lists = [
        "/users",
        "/grants",
        "/jobs",
        "/queues",
        "/crons",
        "/modules",
        "/modules/m/records",
        "/audit?text=seq",
    ];
    let (before, checkpoint) =
        (lists.map(|path| fleet.api.list(path)), fleet.api.get("/audit/checkpoint").ok());

    let (database, data) = (format!("--database={}", postgres.url()), fleet.here("--data=@/scheduler"));
    let migrate = |fleet: &Fleet| fleet.cli(&["migrate", &data, &database]);
    assert!(migrate(&fleet).stderr.contains("stop the scheduler first"));
    fleet.scheduler.kill();
    migrate(&fleet).ok();
    fleet.scheduler.respawn();
    assert_eq!(fleet.scheduler.exit_code(), Some(1));
    assert!(fleet.scheduler.log().contains("moved to PostgreSQL"));

    let shared = [
        database.clone(),
        format!("--zookeeper={}", zookeeper.servers()),
        fleet.here("--key-file=@/scheduler/master.key"),
    ];
    fleet.scheduler.flags.extend(shared.clone());
    fleet.restart();
    fleet.peers.push(Scheduler::start(fleet.path("second"), shared.into(), false, None));
    fleet.await_leader(&[0, 1]);
    fleet.await_registered();
    assert_eq!(lists.map(|path| fleet.api_of(1).list(path)), before);
    assert_eq!(fleet.api.post("/audit/verify", json!({"checkpoint": checkpoint})).ok()["ok"], true);
    assert_eq!(ada.with_header("x", "y").run("h1", "true", NONE)["state"], "succeeded");

    // The agents have learnt of the second scheduler, and need the first no more.
    fleet.scheduler.kill();
    let api = fleet.api_of(fleet.await_leader(&[1]));
    open(&fleet, "go");
    assert_eq!(api.wait(&running)["executions"]["items"][0]["stdout"], "done\n");
    assert_eq!(modules::call(&api, "h2", "m", NONE)["stdout"], "from m\n");
    assert_eq!((fleet.lines("ran").len(), api.list("/audit?action=host.enrol").len()), (1, 2));
}

#[test]
fn schedulers_share_a_database_only_as_a_cluster() {
    let mut fleet = Fleet::start(Setup { hosts: 1, on_postgres: true, ..Setup::default() });
    let shared = vec![
        format!("--database={}", fleet.postgres.as_ref().unwrap().url()),
        fleet.here("--key-file=@/scheduler/master.key"),
    ];
    let refusal = |fleet: &Fleet, flags: Vec<String>| {
        let mut second = Scheduler::start(fleet.path(&fastrand::u32(..).to_string()), flags, false, None);
        assert_eq!(second.exit_code(), Some(1));
        second.log()
    };
    // Nothing listens there: a scheduler must start without it.
    let zookeeper = format!("--zookeeper=127.0.0.1:{}", free_port());
    assert!(refusal(&fleet, shared.clone()).contains("each needs --zookeeper"));
    assert!(
        refusal(&fleet, [shared.clone(), vec![zookeeper.clone()]].concat())
            .contains("without --zookeeper is running")
    );
    assert!(refusal(&fleet, vec![zookeeper.clone()]).contains("--zookeeper needs --database"));
    assert!(
        refusal(&fleet, [shared.clone(), vec!["--zookeeper=a:b".into()]].concat())
            .contains("takes HOST:PORT")
    );
    assert_eq!(fleet.api.run("h1", "true", NONE)["state"], "succeeded");

    fleet.scheduler.flags.push(zookeeper);
    fleet.restart();
    assert!(refusal(&fleet, shared).contains("each needs --zookeeper"));
    assert_eq!(fleet.api.run("h1", "true", NONE)["state"], "succeeded");
}
