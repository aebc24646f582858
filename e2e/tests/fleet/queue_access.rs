//! Queues and crons under grants and approval rules.

use drover_e2e::*;
use serde_json::json;

use crate::approvals::person;
use crate::crons::{EACH_SECOND, await_run, cron};
use crate::queues::{await_states, submit};
use crate::*;

fn save(fleet: &Fleet, name: &str, command: &str) {
    let spec = json!({"params": {"tag": {"default": "none"}}, "steps": [{"id": "a", "target": "h1", "run": fleet.here(command)}]});
    fleet.api.send("PUT", &format!("/queue-definitions/{name}"), spec).ok();
}

#[test]
fn a_grant_allows_one_saved_queue_and_no_shell() {
    let fleet = Fleet::of(1);
    ["echo old", "echo v2 $DROVER_PARAM_TAG", "echo v2 $DROVER_PARAM_TAG"]
        .iter()
        .for_each(|command| save(&fleet, "Deploy", command));
    save(&fleet, "wipe", "echo wiped");
    let ann = fleet.user("ann", &[]);
    fleet.cli(&["grant", "ann", "operator", "--hosts", "*", "--queues", "deploy", "--run-as", "*"]).ok();
    let queue = ann.post("/queues?wait=60", json!({"definition": "deploy", "values": {"tag": "; id"}})).ok();
    assert_eq!((&queue["state"], &queue["version"]), (&json!("succeeded"), &json!(2)));
    let job = queue["steps"][0]["job_id"].as_str().unwrap();
    assert_eq!(ann.job(job)["executions"]["items"][0]["stdout"], "v2 ; id\n");

    let step = json!([{"id": "a", "target": "h1", "run": "id"}]);
    ann.post("/jobs", Api::shell("h1", "id", NONE)).refused(403, "may not run");
    ann.post("/queues", json!({"name": "deploy", "steps": step})).refused(403, "may not run");
    ann.post("/queues", json!({"definition": "deploy", "steps": step})).refused(400, "only `version`");
    ann.post("/queues", json!({"definition": "deploy", "values": {"command": "id"}}))
        .refused(400, "no parameter");
    ann.post("/queues", json!({"definition": "deploy", "version": 1})).refused(403, "may not run");
    ann.post("/queues", json!({"definition": "wipe"})).refused(404, "no saved queue");
    ann.send("PUT", "/queue-definitions/deploy", json!({"steps": step})).refused(403, "manage_queues");
    ann.post("/crons", cron(&fleet, "h1", "id", NONE)).refused(403, "may not run");

    assert!(fleet.cli(&["queue", "run", "deploy", "--version", "1", "--json"]).ok().contains("echo old"));
    fleet.cli(&["queue", "run", "wipe"]).ok();
    assert_eq!(
        (column(&ann.list("/queues"), "id"), column(&ann.list("/queue-definitions"), "name")),
        (id(&queue).into(), "Deploy".into())
    );
    assert!(!json!(ann.list("/jobs")).to_string().contains("wiped"));

    let by_name = ann.post("/crons", json!({"rule": EACH_SECOND, "queue": {"definition": "deploy"}})).ok();
    assert!(await_run(&fleet, id(&by_name), "succeeded")["queue_id"].is_string());
    assert_eq!(fleet.cli(&["queue", "unsave", "deploy"]).code, 2);
}

#[test]
fn queues_and_crons_on_hidden_hosts_are_hidden_and_each_step_is_checked_as_it_starts() {
    let fleet = Fleet::of(2);
    let ann = fleet.user("ann", &operator("h1"));
    let events = ann.events("/events?kind=queue");
    let hidden = submit(
        &fleet,
        &fleet.api,
        "steps: [{id: a, target: h1, run: 'true'}, {id: b, target: h2, run: 'true'}]",
    );
    fleet.api.post("/crons", cron(&fleet, "*", "true", json!({"name": "both", "paused": true}))).ok();
    for path in [
        format!("/queues/{hidden}"),
        "/crons/both".into(),
        "/crons/both/runs".into(),
        "/crons/both/hosts".into(),
    ] {
        assert_eq!(ann.get(&path).status, 404, "{path}");
    }
    assert_eq!((ann.list("/queues"), ann.list("/crons")), (vec![], vec![]));

    let own = submit(
        &fleet,
        &ann,
        &format!(
            "steps: [{{id: a, target: h1, run: '{}'}}, {{id: b, target: h1, run: 'true', needs: [a]}}]",
            gate("go")
        ),
    );
    assert_eq!({ events }.nth(1).unwrap()["queue_id"], own);
    fleet.cli(&["ungrant", id(&fleet.api.list("/grants?user=ann")[0])]).ok();
    open(&fleet, "go");
    await_states(&fleet, &own, "failed: succeeded failed");
}

#[test]
fn a_queue_is_no_way_round_an_approval_rule() {
    let mut fleet = Fleet::of(2);
    fleet.cli(&["approval-rule", "set", "many", "--min-hosts", "2"]).ok();
    let (ann, bob) = (fleet.user("ann", &operator("*")), person(&fleet, "bob"));
    let one_by_one = submit(&fleet, &ann, "{for_each: {target: '*'}, steps: [{id: a, run: 'true'}]}");
    await_states(&fleet, &one_by_one, "awaiting_approval: pending pending");
    bob.post(&format!("/queues/{one_by_one}/stop"), NONE).ok();
    assert_eq!(ann.post(&format!("/queues/{one_by_one}/resume"), NONE).ok()["state"], "awaiting_approval");

    let queue = submit(&fleet, &ann, "steps: [{id: a, target: 'h*', run: 'echo $DROVER_HOST >> @/ran'}]");
    let approve = |api: &Api| api.post(&format!("/queues/{queue}/approve?wait=60"), NONE);
    approve(&ann).refused(403, "their own");
    fleet.add(&["h3"], &[]);
    assert_eq!(approve(&bob).ok()["state"], "succeeded");
    assert!(fleet.lines("ran").len() == 2 && !fleet.lines("ran").contains(&"h3".into()));
    assert_eq!(fleet.api.list("/audit?action=execution.end&host=h2")[0]["details"]["approver"], "bob");

    fleet.cli(&["host", "label", "h1", "next=yes"]).ok();
    let steps = format!(
        "steps: [{{id: a, target: h1, run: '{}'}}, {{id: b, target: next=yes, run: 'true', needs: [a]}}]",
        gate("go")
    );
    let grows = submit(&fleet, &ann, &steps);
    fleet.cli(&["host", "label", "h1", "next-"]).ok();
    fleet.cli(&["host", "label", "h2", "next=yes"]).ok();
    open(&fleet, "go");
    await_states(&fleet, &grows, "failed: succeeded failed");
}

#[test]
fn a_cron_is_no_way_round_an_approval_rule() {
    let mut fleet = Fleet::of(1);
    fleet.cli(&["approval-rule", "set", "all"]).ok();
    let (ann, bob) = (fleet.user("ann", &operator("*")), person(&fleet, "bob"));
    save(&fleet, "saved", "true");
    let modes = ["scheduler", "agent"]
        .map(|mode| cron(&fleet, "*", "echo $DROVER_HOST >> @/ran", json!({"name": mode, "mode": mode})));
    for spec in modes
        .into_iter()
        .chain([json!({"name": "saved", "rule": EACH_SECOND, "queue": {"definition": "saved"}})])
    {
        assert_eq!(ann.post("/crons", spec).ok()["state"], "awaiting_approval");
    }
    sleep_s(1.5);
    assert_eq!(fleet.api.list("/jobs"), [NONE; 0]);
    for name in ["scheduler", "agent", "saved"] {
        ann.post(&format!("/crons/{name}/approve"), NONE).refused(403, "their own");
        bob.post(&format!("/crons/{name}/approve"), NONE).ok();
        await_run(&fleet, name, "succeeded");
    }

    fleet.add(&["h2"], &[]);
    save(&fleet, "saved", "echo changed >> @/ran");
    for list in ["/jobs", "/queues"] {
        eventually("a firing waits for approval", || {
            fleet.api.list(&format!("{list}?state=awaiting_approval")).len() == 1
        });
    }
    eventually("h2 is told why not", || {
        json!(fleet.api.list("/crons/agent/hosts")).to_string().contains("approval rule `all`")
    });
    assert_eq!(ann.send("PATCH", "/crons/agent", json!({"splay_s": 1})).ok()["state"], "awaiting_approval");
    assert_eq!(
        ann.send("PATCH", "/crons/agent", json!({"paused": false})).ok()["state"],
        "awaiting_approval"
    );
    assert!(fleet.lines("ran").iter().all(|line| line == "h1"));
}

#[test]
fn a_cron_has_the_rights_of_whoever_last_edited_it() {
    let fleet = Fleet::of(1);
    let ann = fleet.user("ann", &operator("*"));
    for mode in ["scheduler", "agent"] {
        fleet
            .api
            .post(
                "/crons",
                cron(&fleet, "h1", &format!("echo x >> @/{mode}.ran"), json!({"name": mode, "mode": mode})),
            )
            .ok();
        assert_eq!(
            ann.send("PATCH", &format!("/crons/{mode}"), json!({"paused": false})).ok()["owner"],
            "admin"
        );
        assert_eq!(
            ann.send("PATCH", &format!("/crons/{mode}"), json!({"lateness_s": 9})).ok()["owner"],
            "ann"
        );
        await_run(&fleet, mode, "succeeded");
    }
    fleet.cli(&["ungrant", id(&fleet.api.list("/grants?user=ann")[0])]).ok();
    assert!(
        await_run(&fleet, "scheduler", "failed")["note"].as_str().unwrap().contains("ann, may no longer run")
    );
    eventually("the host has let go", || fleet.api.list("/crons/agent/hosts")[0]["version"].is_null());
    assert_eq!(column(&fleet.api.list("/crons?troubled=true"), "name"), "agent scheduler");
    assert_eq!(fleet.api.list("/audit?action=cron.withdraw&host=h1").len(), 1);
    sleep_s(0.5);
    let counts = || ["scheduler.ran", "agent.ran"].map(|file| fleet.lines(file).len());
    let before = counts();
    sleep_s(2.2);
    assert_eq!(counts(), before);
}

#[test]
fn subjects_are_hosts_of_the_queue_and_a_later_rule_counts_them_all() {
    let fleet = Fleet::of(2);
    let ann = fleet.user("ann", &operator("h1"));
    let about_h2 =
        submit(&fleet, &fleet.api, "{for_each: {target: h2}, steps: [{id: a, target: h1, run: 'false'}]}");
    await_states(&fleet, &about_h2, "failed: failed");
    ann.post(&format!("/queues/{about_h2}/resume"), NONE).refused(404, "no such queue");

    let yaml = "{params: {db_password: {default: hunter2}}, for_each: {target: '*'}, steps: [{id: a, confirm: true, run: 'true'}]}";
    let queue = submit(&fleet, &fleet.api, yaml);
    fleet.cli(&["approval-rule", "set", "many", "--min-hosts", "2"]).ok();
    fleet.cli(&["queue", "confirm", &queue, "a"]).ok();
    await_states(&fleet, &queue, "failed: failed skipped");
    fleet.api.post("/queues", json!({"params": {"db_password": "hunter2"}})).refused(400, "line 1");
    let viewer = fleet.user("viewer", &[json!({"role": "viewer"})]);
    assert!(
        !(fleet.api.get("/audit/export").text() + &viewer.get(&format!("/queues/{queue}")).ok().to_string())
            .contains("hunter2")
    );
}
