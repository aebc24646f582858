//! What other systems rely on: webhooks, metrics and GraphQL.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_e2e::*;
use ring::hmac;
use serde_json::{Value, json};

use crate::*;

/// Takes one delivery, checks its signature, answers with `status`, and returns its id and body.
fn receive(listener: &TcpListener, secret: &str, status: u16) -> (String, Value) {
    let mut accepted = None;
    eventually("a delivery comes", || {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    let mut stream = BufReader::new(accepted.unwrap().0);
    let head: Vec<String> =
        stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header =
        |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap();
    let mut body = vec![0; header("content-length").parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    write!(stream.get_mut(), "HTTP/1.1 {status} X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        .unwrap();
    let key = hmac::Key::new(
        hmac::HMAC_SHA256,
        &BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap()).unwrap(),
    );
    let signed =
        [format!("{}.{}.", header("webhook-id"), header("webhook-timestamp")).as_bytes(), &body].concat();
    assert_eq!(
        header("webhook-signature"),
        format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&key, &signed)))
    );
    (header("webhook-id").into(), serde_json::from_slice(&body).unwrap())
}

#[test]
fn webhooks_are_signed_and_retried_through_a_restart() {
    let mut fleet = Fleet::of(1);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let secret = fleet
        .cli(&["webhook", "add", &format!("http://{}/private-path", listener.local_addr().unwrap())])
        .ok();
    let deliveries = format!("/webhooks/{}/deliveries", id(&fleet.api.list("/webhooks")[0]));
    fleet.api.run("h1", "true", NONE);
    let failed = fleet.api.run("h1", "false", NONE);
    let first = receive(&listener, &secret, 500);
    assert_eq!((&first.1["type"], &first.1["data"]["job_id"]), (&json!("job_failed"), &failed["job_id"]));
    eventually("the failure is noted", || fleet.api.list(&deliveries)[0]["last_error"].is_string());
    fleet.restart();
    assert_eq!(receive(&listener, &secret, 204), first);

    fleet.cli(&["approval-rule", "set", "all"]).ok();
    fleet.api.start("h1", "true", NONE);
    assert_eq!(receive(&listener, &secret, 200).1["type"], "approval_waiting");
    fleet.agents[0].kill_with_keeper();
    let offline = receive(&listener, &secret, 200).1;
    assert_eq!([&offline["type"], &offline["data"]["host"]], ["host_offline", "h1"]);
    eventually("all are delivered", || {
        column(&fleet.api.list(&deliveries), "state") == "delivered delivered delivered"
    });
    assert!(!fleet.api.get("/audit/export").text().contains("private-path"));
}

#[test]
fn webhooks_tell_once_of_a_failed_queue_and_of_a_failing_or_overdue_cron() {
    let mut fleet = Fleet::of(1);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let secret =
        fleet.cli(&["webhook", "add", &url, "--events", "queue_failed,cron_failing,cron_overdue"]).ok();
    let next = || receive(&listener, &secret, 200).1;
    let queue = queues::submit(&fleet, &fleet.api, "steps: [{id: a, target: h1, run: 'false'}]");
    assert_eq!(next()["data"]["queue_id"], queue);

    let options = json!({"name": "c", "mode": "agent", "lateness_s": 2});
    fleet.api.post("/crons", crons::cron(&fleet, "h1", "echo x >> @/ran; false", options)).ok();
    assert_eq!(next()["type"], "cron_failing");
    crons::await_more(&fleet, "ran", 2);
    fleet.agents[0].process.kill();
    let overdue = next();
    assert_eq!([&overdue["type"], &overdue["data"]["run"]["host"]], ["cron_overdue", "h1"]);
    let host = &fleet.api.list("/crons/c/hosts")[0];
    assert!(host["failing"] == true && host["overdue"] == true && host["durations_ms"][1].is_u64(), "{host}");
    fleet.agents[0].restart();
    eventually("it is on time again", || fleet.api.get("/crons/c").ok()["overdue"] == false);
}

#[test]
fn metrics_need_a_token_and_probes_do_not() {
    let fleet = Fleet::of(2);
    fleet.api.run("*", "[ $DROVER_HOST = h1 ]", NONE);
    let (stranger, metrics) = (Api::new(&fleet.api.url), fleet.api.get("//metrics").text());
    assert_eq!(["//healthz", "//readyz", "//metrics"].map(|path| stranger.get(path).status), [200, 200, 401]);
    for line in [
        "drover_hosts{state=\"online\"} 2",
        "drover_executions_ended_total{state=\"failed\"} 1",
        "drover_jobs_ended_total{state=\"failed\"} 1",
        "drover_ready 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in\n{metrics}");
    }
}

#[test]
fn graphql_runs_pages_and_links() {
    let fleet = Fleet::of(3);
    let run = "mutation($job: JobSpecInput!) { createJob(input: $job, wait: 60, reason: \"why\") { state reason executions(first: 2) { edges { node { stdout exitCode job { total } } } pageInfo { hasNextPage endCursor } } } }";
    let job = json!({"target": "*", "module": "shell", "params": {"command": "echo $DROVER_PARAM_MY_TEXT", "my_text": "hi"}, "timeoutS": 9});
    let answer = fleet.api.post("//graphql", json!({"query": run, "variables": {"job": job}})).ok();
    let edge = json!({"node": {"stdout": "hi\n", "exitCode": 0, "job": {"total": 3}}});
    let executions = json!({"edges": [edge, edge], "pageInfo": {"hasNextPage": true, "endCursor": "1"}});
    assert_eq!(
        answer,
        json!({"data": {"createJob": {"state": "SUCCEEDED", "reason": "why", "executions": executions}}})
    );
    let rest = fleet
        .api
        .graphql(r#"{ jobs(state: SUCCEEDED) { nodes { executions(after: "1") { nodes { host } } } } }"#);
    assert_eq!(rest["data"]["jobs"]["nodes"][0]["executions"]["nodes"], json!([{"host": "h3"}]));

    let partly = fleet.api.graphql(r#"mutation { a: createUser(input: {name: "ann"}) { name } b: createUser(input: {name: "ann"}) { name } }"#);
    assert_eq!(
        (&partly["data"], &partly["errors"][0]["path"]),
        (&json!({"a": {"name": "ann"}, "b": null}), &json!(["b"]))
    );
    assert_eq!(column(&fleet.api.list("/audit?action=user.create"), "interface"), "graphql graphql");
    assert_eq!(fleet.api.graphql(&"{a".repeat(200_000))["errors"][0]["extensions"]["code"], "TOO_LARGE");
}
