//! Grants limit what people can run and what they can read.

use drover_e2e::*;
use serde_json::json;

use crate::*;

on_both!(limits_hold_for_reading);

#[test]
fn an_operator_runs_only_on_the_hosts_and_as_the_users_named() {
    let fleet = Fleet::of(3);
    let own_user = fleet.host("h1")["facts"]["user"].clone();
    let ann = fleet.user(
        "ann",
        &[
            json!({"role": "operator", "hosts": "h1", "run_as": [own_user]}),
            json!({"role": "viewer", "hosts": "h2"}),
        ],
    );
    let command = fleet.here("echo $DROVER_HOST >> @/ran");
    assert_eq!(ann.run("h1", &command, NONE)["user"], own_user);
    ann.post("/jobs", Api::shell("h1", &command, json!({"run_as": "daemon"}))).refused(403, "h1 as daemon");
    ann.post("/jobs", Api::shell("*", &command, NONE)).refused(403, "on h2 as");
    // A hidden host answers exactly as one that does not exist.
    assert_eq!(
        ann.post("/jobs", Api::shell("h3", &command, NONE)).text().replace("h3", "h9"),
        ann.post("/jobs", Api::shell("h9", &command, NONE)).text()
    );
    ann.send("PATCH", "/hosts/h1", json!({"labels": {}})).refused(403, "manage_hosts");

    let bob = fleet.user("bob", &[json!({"role": "operator", "hosts": "*"})]);
    assert_eq!(
        bob.post("/jobs?wait=60", json!({"target": "*", "module": "ping"})).ok()["state"],
        "succeeded"
    );
    bob.post("/jobs", Api::shell("h1", &command, NONE)).refused(403, "may not run");
    let admins = fleet.api.start("h1", &fleet.here(&gate("go")), NONE);
    bob.post(&format!("/jobs/{admins}/cancel"), NONE).refused(403, "may not run");
    assert_eq!(fleet.lines("ran"), ["h1"]);

    for (grant, cause) in [
        (json!({}), "must name its `hosts`"),
        (json!({"hosts": "fact.os=linux"}), "not on facts"),
        (json!({"hosts": "*", "modules": ["shell"]}), "run_as"),
    ] {
        let mut grant = grant;
        (grant["user"], grant["role"]) = ("bob".into(), "operator".into());
        fleet.api.post("/grants", grant).refused(400, cause);
    }
}

#[test]
fn a_custom_role_reaches_a_user_through_a_group_and_follows_labels() {
    let fleet = Fleet::of(2);
    let ann = fleet.user("ann", &[]);
    fleet.cli(&["role", "set", "runner", "run"]).ok();
    fleet.cli(&["grant", "group:ops", "runner", "--hosts", "team=ops", "--run-as", "*"]).ok();
    ann.get("/hosts").refused(403, "view");
    fleet.cli(&["user", "edit", "ann", "--groups", "ops"]).ok();
    assert_eq!(ann.list("/hosts"), [NONE; 0]);
    fleet.cli(&["host", "label", "h2", "team=ops"]).ok();
    assert_eq!(ann.run("*", "echo $DROVER_HOST", NONE)["stdout"], "h2\n");
    assert_eq!(fleet.cli(&["role", "rm", "runner"]).code, 2);
    fleet.cli(&["user", "edit", "ann", "--disable"]).ok();
    ann.get("/hosts").refused(401, "disabled");
}

fn limits_hold_for_reading(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 2, on_postgres, ..Setup::default() });
    let ann = fleet.user("ann", &[json!({"role": "auditor", "hosts": "h1"})]);
    let events = ann.events("/events");
    let hidden = fleet.api.start("h2", "echo out-h2", NONE);
    fleet.api.wait(&hidden);
    let shared = fleet.api.start("h1,h2", "echo out-$DROVER_HOST", NONE);
    fleet.api.wait(&shared);

    assert_eq!(
        (&ann.job(&shared)["total"], &ann.list("/jobs")[0]["counts"]),
        (&json!(1), &json!({"succeeded": 1}))
    );
    for path in [
        "/hosts/h2".into(),
        format!("/jobs/{hidden}"),
        format!("/jobs/{hidden}/output"),
        format!("/jobs/{shared}/executions/h2/stdout"),
    ] {
        assert_eq!(ann.get(&path).status, 404, "{path}");
    }
    ann.get("//metrics").refused(403, "no limits");
    ann.post("/audit/verify", NONE).refused(403, "no limits");
    assert_eq!((ann.list("/jobs?host=h2"), ann.list("/audit?host=h2")), (vec![], vec![]));
    let everything = "{ hosts(first: 9) { nodes { name jobs(first: 9) { nodes { target executions(first: 9) { nodes { stdout job { target } hostDetails { name } } } } } } } audit { nodes { host details job { target } } } }";
    let seen = [
        json!([
            ann.list("/hosts"),
            ann.list("/jobs"),
            ann.job(&shared),
            ann.list("/audit"),
            ann.graphql(everything)
        ])
        .to_string(),
        json!(ann.events(&format!("/jobs/{shared}/output")).collect::<Vec<_>>()).to_string(),
        json!(
            events
                .take_while(|event| event["kind"] != "job" || event["state"] != "succeeded")
                .collect::<Vec<_>>()
        )
        .to_string(),
        ann.get("/audit/export").text(),
    ];
    for text in seen {
        assert!(
            text.contains("h1")
                && !text.contains("h2")
                && !text.contains(&hidden)
                && !text.contains("errors"),
            "{text}"
        );
    }

    let pinger = fleet.user("pinger", &[json!({"role": "operator", "hosts": "*", "modules": ["ping"]})]);
    assert!(!json!([pinger.job(&shared), pinger.list("/jobs")]).to_string().contains("out-"));
    pinger.get(&format!("/jobs/{shared}/executions/h1/stdout")).refused(403, "may not read");
}

#[test]
fn work_that_starts_later_is_checked_again() {
    let fleet = Fleet::of(2);
    let grant = [json!({"role": "operator", "hosts": "*", "run_as": ["*"]})];
    let (ann, bob) = (fleet.user("ann", &grant), fleet.user("bob", &grant));
    let jobs = [&ann, &bob].map(|user| user.start("*", &fleet.here(&gate("go")), json!({"batch": "1"})));
    fleet.cli(&["ungrant", id(&fleet.api.list("/grants?user=ann")[0])]).ok();
    fleet.cli(&["token", "revoke", id(&fleet.api.list("/tokens?user=bob")[0])]).ok();
    open(&fleet, "go");
    jobs.iter().for_each(|job| fleet.await_states(job, "succeeded skipped"));
}
