//! Enrolment, identity and the link.

use std::io::{BufRead, BufReader, Write, copy};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use drover_e2e::*;
use serde_json::json;

use crate::*;

#[track_caller]
fn assert_refused(fleet: &Fleet, name: &str, token: &str, cause: &str) {
    let mut agent = Agent::start(name, fleet.path(&fastrand::u64(..).to_string()), &["--join", token], false);
    assert_eq!(agent.process.exit_code(), Some(2));
    assert!(agent.process.log().contains(cause), "{}", agent.process.log());
}

#[test]
fn a_join_token_holds_to_its_limits() {
    let fleet = Fleet::of(0);
    let token = fleet.cli(&["join-token", "--names", "web-*", "--label", "env=prod"]).ok();
    assert_refused(&fleet, "db-1", &token, "only hosts named web-*");
    assert_refused(&fleet, "web-<b>", &token, "cannot be a host's name");
    assert_refused(&fleet, "web-1", &token[..token.len() - 3], "not a whole join token");
    let _agent = Agent::start("web-1", fleet.path("web-1"), &["--join", &token], false);
    fleet.await_online("web-1", true);
    let host = fleet.host("WEB-1");
    assert_eq!((&host["labels"], &host["facts"]["os"]), (&json!({"env": "prod"}), &json!("linux")));
    assert!(
        host["facts"]["memory_bytes"].is_string()
            && host["clock_skew_ms"].is_i64()
            && host["version"].is_string()
    );
    assert_refused(&fleet, "web-2", &token, "used up");

    let token = fleet.join_token(NONE);
    fleet.cli(&["join-token", "revoke", id(&fleet.api.list("/join-tokens")[0])]).ok();
    assert_refused(&fleet, "web-2", &token, "revoked");
    let token = fleet.join_token(json!({"ttl_s": 1}));
    eventually("the token expires", || fleet.api.list("/join-tokens").is_empty());
    assert_refused(&fleet, "web-2", &token, "expired");
}

#[test]
fn an_agent_trusts_only_the_scheduler_of_its_token() {
    let (ours, other) = (Fleet::of(0), Fleet::of(0));
    let agent = Agent::start(
        "h1",
        ours.path("h1"),
        &["--join", &ours.join_token(NONE), "--scheduler", &other.scheduler.address],
        false,
    );
    eventually("the agent refuses", || agent.process.log().contains("not the one that the join token named"));
}

#[test]
fn a_taken_name_is_refused_and_shown_until_its_host_is_removed() {
    let mut fleet = Fleet::of(1);
    let old = fleet.host("h1");
    assert_refused(&fleet, "H1", &fleet.join_token(NONE), "is taken");
    assert!(fleet.cli(&["hosts"]).ok().contains("another machine tried to enrol"));
    fleet.cli(&["host", "rm", "h1"]).ok();
    assert_eq!(fleet.agents[0].process.exit_code(), Some(2));
    fleet.add(&["H1"], &[]);
    assert_ne!(fleet.host("h1")["id"], old["id"]);
}

#[test]
fn a_copied_identity_never_runs_anything_unless_an_admin_accepts_the_move() {
    let mut fleet = Fleet::of(1);
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([fleet.path("h1"), fleet.path("clone")])
            .status()
            .unwrap()
            .success()
    );
    let clone = Agent::start("h1", fleet.path("clone"), &[], false);
    eventually("the clone is shown", || {
        fleet.host("h1")["conflict"]["reason"] == "its key was used from another machine or folder"
    });
    eventually("the clone is told", || clone.process.log().contains("this is a copy"));
    assert_eq!(
        fleet.api.run("h1", "echo $PPID", NONE)["stdout"],
        format!("{}\n", fleet.agents[0].keeper().unwrap())
    );

    fleet.agents[0].kill_with_keeper();
    fleet.await_online("h1", false);
    let job = fleet.api.start("h1", "true", json!({"deliver_within_s": 120}));
    assert_eq!(fleet.api.get(&format!("/jobs/{job}?wait=2")).json()["counts"], json!({"pending": 1}));
    fleet.cli(&["host", "accept", "h1"]).ok();
    assert_eq!(fleet.api.wait(&job)["state"], "succeeded");
}

#[test]
fn a_twin_that_looks_the_same_is_refused_while_the_original_answers() {
    let fleet = Fleet::of(1);
    // The same path on a file system of its own, as in a second container of one image.
    let script = r#"identity=$(cat "$0/identity.json"); mount -t tmpfs twin "$0"; echo "$identity" > "$0/identity.json"; exec "$1" --data "$0""#;
    let mut twin = Command::new("unshare");
    twin.args(["--map-root-user", "--mount", "sh", "-c", script])
        .arg(fleet.path("h1"))
        .arg(binary("drover-agent"));
    let _twin = Process::start(&mut twin, &fleet.path("twin.log"));
    eventually("the twin is shown", || fleet.host("h1")["conflict"].is_object());
    assert_eq!(
        fleet.api.run("h1", "echo $PPID", NONE)["stdout"],
        format!("{}\n", fleet.agents[0].keeper().unwrap())
    );
}

#[test]
fn revoking_a_host_cuts_it_off_and_settles_its_work() {
    let mut fleet = Fleet::of(2);
    let job = fleet.api.start("h1", &fleet.here(&gate("go")), NONE);
    fleet.await_states(&job, "running");
    fleet.cli(&["host", "revoke", "h1"]).ok();
    assert_eq!((&fleet.host("h1")["online"], fleet.api.states(&job)), (&json!(false), "lost".into()));
    assert_eq!(fleet.agents[0].process.exit_code(), Some(2));
    assert_eq!(fleet.api.run("h1", "true", NONE)["state"], "unreachable");
    assert_eq!(fleet.cli(&["run", "*", "--dry-run", "--", "true"]).ok(), "h2");
}

#[test]
fn labels_change_what_a_target_matches() {
    let fleet = Fleet::of(2);
    fleet.cli(&["host", "label", "h2", "env=prod", "tier=web"]).ok();
    assert_eq!(column(&fleet.api.list("/hosts?target=env%3Dprod"), "name"), "h2");
    assert_eq!(fleet.cli(&["host", "label", "h2", "env-"]).ok(), "h2: tier=web");
    fleet.api.send("PATCH", "/hosts/h2", json!({"labels": {"a b": "c"}})).refused(400, "label's key");
    assert_eq!(fleet.api.get("/hosts?limit=1").ok()["next"], "h1");
}

#[test]
fn an_ephemeral_host_removes_itself_and_its_history_stays() {
    let fleet = Fleet::of(0);
    let agent = Agent::start(
        "spot",
        fleet.path("spot"),
        &["--join", &fleet.join_token(json!({"ephemeral_s": 3}))],
        false,
    );
    fleet.await_online("spot", true);
    fleet.api.run("spot", "true", NONE);
    drop(agent);
    eventually("the host is removed", || fleet.api.list("/hosts").is_empty());
    assert_eq!(column(&fleet.api.list("/jobs?host=spot"), "state"), "succeeded");
}

#[test]
fn a_certificate_renews_itself_even_after_it_has_expired() {
    let mut fleet =
        Fleet::start(Setup { hosts: 1, flags: vec!["--certificate-lifetime=2s".into()], ..Setup::default() });
    eventually("it is renewed", || fleet.agents[0].process.log().contains("renewed this host's certificate"));
    fleet.agents[0].kill_with_keeper();
    let expiry = fleet.host("h1")["certificate_expires_at"].clone();
    std::thread::sleep(std::time::Duration::from_secs(4));
    fleet.agents[0].restart();
    eventually("it is renewed again", || fleet.host("h1")["certificate_expires_at"] != expiry);
    assert_eq!(fleet.api.run("h1", "true", NONE)["state"], "succeeded");
}

#[test]
fn an_agent_dials_through_a_proxy() {
    let mut fleet = Fleet::of(0);
    let (proxy, scheduler) = (TcpListener::bind("127.0.0.1:0").unwrap(), fleet.scheduler.address.clone());
    let address = proxy.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            if head[0] != "CONNECT scheduler.invalid:1 HTTP/1.1"
                || !head.contains(&"Proxy-Authorization: Basic bWU6cEBzcw==".into())
            {
                client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").unwrap();
                continue;
            }
            let server = TcpStream::connect(&scheduler).unwrap();
            client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
            {
                std::thread::spawn(move || copy(&mut from, &mut to));
            }
        }
    });
    fleet.add(
        &["h1"],
        &["--scheduler", "scheduler.invalid:1", "--proxy", &format!("http://me:p%40ss@{address}")],
    );
    assert_eq!(fleet.api.run("h1", "echo through", NONE)["stdout"], "through\n");
    let denied = Agent::start(
        "h2",
        fleet.path("h2"),
        &["--join", &fleet.join_token(NONE), "--proxy", &format!("http://{address}")],
        false,
    );
    eventually("the proxy's answer is shown", || denied.process.log().contains("it answered 407"));
}
