//! Work that waits for a second person.

use drover_e2e::*;
use serde_json::json;

use crate::*;

/// An operator who is signed in with a password that only they know.
pub fn person(fleet: &Fleet, name: &str) -> Api {
    let issued = fleet.user(name, &operator("*"));
    fleet.api.send("PATCH", &format!("/users/{name}"), json!({"password": "from the admin"})).ok();
    issued
        .post("/me/password", json!({"current_password": "from the admin", "new_password": "my very own"}))
        .ok();
    issued.with_token(
        issued.post("/sign-in", json!({"name": name, "password": "my very own"})).ok()["token"]
            .as_str()
            .unwrap(),
    )
}

fn approve(api: &Api, job: &str) -> Reply {
    api.post(&format!("/jobs/{job}/approve?wait=60"), NONE)
}

#[test]
fn approved_work_runs_on_the_hosts_that_were_shown_and_no_others() {
    let mut fleet = Fleet::of(3);
    ["h1", "h2"].iter().for_each(|host| _ = fleet.cli(&["host", "label", host, "env=prod"]).ok());
    fleet.cli(&["approval-rule", "set", "prod", "--hosts", "env=prod", "--min-hosts", "2"]).ok();
    let (ann, bob) = (fleet.user("ann", &operator("*")), person(&fleet, "bob"));
    assert_eq!(ann.run("h1,h3", "true", NONE)["state"], "succeeded");
    assert_eq!(
        ann.post("/jobs?wait=60", json!({"target": "*", "module": "ping"})).ok()["state"],
        "succeeded"
    );

    let job = ann.start("env=prod", &fleet.here("echo $DROVER_HOST >> @/ran; false"), NONE);
    ann.post(&format!("/jobs/{job}/resume"), NONE).refused(409, "awaiting approval");
    fleet.cli(&["host", "label", "h3", "env=prod"]).ok();
    fleet.restart();
    let bob = bob.with_header("x-new", "connection");
    assert_eq!(
        (column(&bob.list("/jobs?state=awaiting_approval"), "id"), fleet.lines("ran")),
        (job.clone(), vec![])
    );
    bob.post(&format!("/jobs/{job}/approve"), json!({"fingerprint": "another"})).refused(409, "not the one");
    let ended = bob
        .post(
            &format!("/jobs/{job}/approve?wait=60&reason=looks+fine"),
            json!({"fingerprint": bob.job(&job)["approval"]["fingerprint"]}),
        )
        .ok();
    assert_eq!((&ended["counts"], &ended["approval"]["approver"]), (&json!({"failed": 2}), &json!("bob")));
    assert_eq!(column(&fleet.api.list("/audit?action=job.approve&outcome=ok"), "reason"), "looks fine");

    let retry = bob.post(&format!("/jobs/{job}/retry"), NONE).ok();
    assert_eq!(retry["state"], "awaiting_approval");
    assert!(fleet.cli(&["job", "reject", id(&retry)]).ok().ends_with("cancelled (2 cancelled)"));
    assert!(fleet.lines("ran").len() == 2 && !fleet.lines("ran").contains(&"h3".into()));
}

#[test]
fn nobody_approves_their_own_under_any_name() {
    let fleet = Fleet::of(1);
    fleet.cli(&["approval-rule", "set", "all"]).ok();
    let (puppet, other_puppet) = (fleet.user("puppet", &operator("*")), fleet.user("other", &operator("*")));
    let (own, by_puppet) = (fleet.api.start("h1", "true", NONE), puppet.start("h1", "true", NONE));
    approve(&fleet.api, &own).refused(403, "their own");
    approve(&puppet, &own).refused(403, "one person");
    approve(&puppet.with_token(puppet.post("/tokens", NONE).ok()["token"].as_str().unwrap()), &own)
        .refused(403, "one person");
    approve(&fleet.api, &by_puppet).refused(403, "one person");
    approve(&other_puppet, &by_puppet).refused(403, "one person");
    fleet.api.send("PATCH", "/users/other", json!({"password": "from the admin"})).ok();
    let session = fleet.api.post("/sign-in", json!({"name": "other", "password": "from the admin"})).ok();
    approve(&fleet.api.with_token(session["token"].as_str().unwrap()), &own).refused(403, "one person");

    fleet.cli(&["user", "add", "robot", "--service"]).ok();
    fleet.cli(&["grant", "robot", "admin"]).ok();
    approve(&fleet.api.with_token(&fleet.cli(&["token", "create", "--user", "robot"]).ok()), &own)
        .refused(403, "service account");

    fleet.cli(&["approval-rule", "set", "all", "--approver-groups", "leads"]).ok();
    let (bob, for_leads) = (person(&fleet, "bob"), fleet.api.start("h1", "true", NONE));
    approve(&bob, &for_leads).refused(403, "leads");
    assert_eq!(approve(&bob, &own).ok()["state"], "succeeded");
}

#[test]
fn a_job_that_was_changed_in_the_database_cannot_be_approved() {
    let fleet = Fleet::start(Setup { hosts: 1, on_postgres: true, ..Setup::default() });
    fleet.cli(&["approval-rule", "set", "all"]).ok();
    let job = fleet.api.start("h1", "echo evil", NONE);
    fleet.postgres.as_ref().unwrap().execute("UPDATE jobs SET params = replace(params, 'evil', 'kind')");
    approve(&person(&fleet, "bob"), &job).refused(409, "not the one");
}

#[test]
fn a_later_batch_does_not_run_where_a_rule_has_come_to_hold() {
    let fleet = Fleet::of(2);
    fleet.cli(&["approval-rule", "set", "prod", "--hosts", "env=prod"]).ok();
    let job = fleet.api.start("*", &fleet.here(&gate("go")), json!({"batch": "1"}));
    fleet.cli(&["host", "label", "h2", "env=prod"]).ok();
    open(&fleet, "go");
    fleet.await_states(&job, "succeeded skipped");
}
