//! The audit log: what it holds, how it is searched, and how tampering shows.

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

on_both!(the_log_answers_after_the_job_is_pruned, searches_find_what_they_should);

fn verify(fleet: &Fleet, flags: &[&str]) -> Value {
    let run = fleet.cli(&[&["audit", "verify", "--json"], flags].concat());
    let verification: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(run.code, i32::from(verification["ok"] != true), "{run:?}");
    verification
}

/// Checks an export with no scheduler, and returns the entry that it names.
fn verify_offline(fleet: &Fleet, export: &str, flags: &[&str]) -> Value {
    std::fs::write(fleet.path("export"), export).unwrap();
    let verification = verify(fleet, &[&["--file", "export", "--public-key", "key.pem"], flags].concat());
    if verification["ok"] == true { json!("ok") } else { verification["bad_seq"].clone() }
}

fn save(fleet: &Fleet, command: &str, name: &str) {
    std::fs::write(fleet.path(name), fleet.cli(&["audit", command]).ok()).unwrap();
}

fn add_users(fleet: &Fleet, numbers: std::ops::Range<usize>) {
    numbers.for_each(|number| _ = fleet.api.post("/users", json!({"name": format!("u{number}")})).ok());
}

fn the_log_answers_after_the_job_is_pruned(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 2, on_postgres, ..Setup::default() });
    let bob = approvals::person(&fleet, "bob");
    fleet.cli(&["approval-rule", "set", "all"]).ok();
    let job = fleet
        .cli(&[
            "run",
            "*",
            "--async",
            "--reason",
            "ticket 7",
            "--param",
            "db_password=hunter2",
            "--",
            "printf",
            "abc",
        ])
        .ok();
    bob.post(&format!("/jobs/{job}/approve?wait=60"), NONE).ok();
    bob.get(&format!("/jobs/{job}/executions/h2/stdout"));
    fleet.cli(&["retention", "--jobs", "1s"]).ok();
    eventually("the job is pruned", || fleet.api.get(&format!("/jobs/{job}")).status == 404);

    let story = fleet.api.list(&format!("/audit?job_id={job}&outcome=ok&after_seq=0"));
    assert_eq!(column(&story, "action"), "job.create job.approve output.read output.download");
    let created = json!([
        story[0]["interface"],
        story[0]["address"],
        story[0]["token"],
        story[0]["details"]["params"],
        story[0]["details"]["hosts"]
    ]);
    let token = fleet.api.get("/me").ok()["token"]["id"].clone();
    assert_eq!(
        created,
        json!(["cli", "127.0.0.1", token, {"command": "printf abc", "db_password": "[removed]"}, ["h1", "h2"]])
    );
    let [ended] = &fleet.api.list("/audit?host=h2&action=execution.end&since=2020-01-01")[..] else {
        panic!()
    };
    let details = &ended["details"];
    let abc_sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(
        json!([
            ended["actor"],
            ended["reason"],
            ended["outcome"],
            details["summary"],
            details["approver"],
            details["exit_code"],
            details["stdout_sha256"]
        ]),
        json!(["admin", "ticket 7", "succeeded", "printf abc", "bob", 0, abc_sha256])
    );
    assert_eq!(details["user"], fleet.host("h2")["facts"]["user"]);
    assert_eq!(verify(&fleet, &[])["ok"], true);
}

fn searches_find_what_they_should(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    fleet.api.run("h1", "echo systemctl restart NGINX.service", json!({"reason": "重启服务"}));
    fleet.api.list("/audit");
    add_users(&fleet, 0..5);
    let users = fleet.api.list("/audit?action=user&after_seq=0");
    let found = |query: &str| column(&fleet.api.list(&format!("/audit?{query}")), "action");
    assert_eq!(found("text=restart+nginx"), "execution.end job.create");
    assert_eq!(found("text=%E9%87%8D%E5%90%AF&action=job.create"), "job.create");
    assert_eq!(found("text=%22nginx%22+OR+u1"), "");
    assert_eq!(found("actor=@host:h1"), "host.enrol");
    assert_eq!(found(&format!("since={}&text=u4", users[4]["at"].as_str().unwrap())), "user.create");
    assert_eq!(found(&format!("until={}&action=user", users[0]["at"].as_str().unwrap())), "");

    let (mut seqs, all) = (vec![0], fleet.api.list("/audit").len() as i64);
    while let [.., last] = &fleet.api.get(&format!("/audit?limit=3&after_seq={}", seqs[seqs.len() - 1])).ok()
        ["items"]
        .as_array()
        .unwrap()[..]
    {
        seqs.push(last["seq"].as_i64().unwrap());
    }
    assert_eq!(seqs, (0..all).step_by(3).chain([all]).collect::<Vec<_>>());
}

#[test]
fn tampering_with_the_database_is_named() {
    let mut fleet = Fleet::start(Setup { on_postgres: true, ..Setup::default() });
    add_users(&fleet, 0..8);
    let sql = |fleet: &Fleet, sql: &str| fleet.postgres.as_ref().unwrap().execute(sql);
    save(&fleet, "checkpoint", "early");
    sql(&fleet, "CREATE TABLE sound AS SELECT * FROM audit");
    let rehash = "UPDATE audit SET hash = sha256((SELECT hash FROM audit WHERE seq = 4) || int8send(seq) || convert_to(entry, 'UTF8')) WHERE seq = 5";
    let edit = "UPDATE audit SET entry = replace(entry, 'admin', 'other') WHERE seq = 5";
    let cases = [
        (edit.to_owned(), 5),
        (format!("{edit}; {rehash}"), 5),
        ("DELETE FROM audit WHERE seq = 6".into(), 6),
        ("DELETE FROM audit WHERE seq <= 3".into(), 1),
        (
            "UPDATE audit SET seq = -seq WHERE seq IN (3, 4); UPDATE audit SET seq = 7 + seq WHERE seq < 0"
                .into(),
            3,
        ),
    ];
    for (tampering, bad_seq) in cases {
        sql(&fleet, &tampering);
        assert_eq!(verify(&fleet, &[])["bad_seq"], bad_seq, "{tampering}");
        assert_ne!(fleet.cli(&["audit", "export", "--action", "user"]).code, 0);
        sql(
            &fleet,
            "DELETE FROM audit WHERE seq IN (SELECT seq FROM sound); INSERT INTO audit SELECT * FROM sound",
        );
    }
    sql(
        &fleet,
        "INSERT INTO audit_pending (entry, mac) SELECT replace(entry, 'u1', 'mole'), mac FROM sound WHERE seq = 4",
    );
    assert_eq!(column(&fleet.api.list("/audit?text=mole"), "action"), "audit.forgery");

    save(&fleet, "checkpoint", "late");
    fleet.scheduler.kill();
    sql(&fleet, "DELETE FROM audit WHERE seq > 10; DELETE FROM audit_terms WHERE rowid > 10");
    fleet.restart();
    assert_eq!(verify(&fleet, &["--checkpoint", "late"])["bad_seq"], 11);
    assert_eq!(verify(&fleet, &["--checkpoint", "early"])["ok"], true);
}

#[test]
fn an_export_is_proved_with_the_public_key_alone() {
    let mut fleet = Fleet::of(0);
    fleet.cli(&["user", "add", "ann", "--reason", "=HYPERLINK(\"x\"),\n你好"]).ok();
    add_users(&fleet, 0..5);
    save(&fleet, "key", "key.pem");
    save(&fleet, "checkpoint", "early");
    add_users(&fleet, 5..6);
    save(&fleet, "checkpoint", "late");
    let export = |flags: &[&str]| fleet.cli(&[&["audit", "export"], flags].concat()).stdout;
    let (whole, filtered, csv) =
        (export(&[]), export(&["--action", "user.create"]), export(&["--format", "csv"]));
    fleet.scheduler.kill();

    let edited = |edit: &dyn Fn(&mut Vec<String>)| {
        let mut lines: Vec<String> = whole.lines().map(Into::into).collect();
        edit(&mut lines);
        lines.join("\n")
    };
    assert_eq!(verify_offline(&fleet, &whole, &["--checkpoint", "late"]), "ok");
    assert_eq!(verify_offline(&fleet, &format!("\u{feff}{}\r\n", whole.replace('\n', "\r\n")), &[]), "ok");
    assert_eq!(verify_offline(&fleet, &edited(&|lines| lines[3] = lines[3].replace("u0", "u9")), &[]), 4);
    assert_eq!(verify_offline(&fleet, &edited(&|lines| _ = lines.remove(4)), &[]), 5);
    assert_eq!(verify_offline(&fleet, &edited(&|lines| _ = lines.remove(0)), &[]), 1);
    assert_eq!(verify_offline(&fleet, &edited(&|lines| lines.swap(2, 3)), &[]), 3);
    assert_eq!(verify_offline(&fleet, &edited(&|lines| lines.swap(0, 1)), &[]), 1);
    let twice = |lines: &mut Vec<String>| lines[3] = lines[3].replacen('{', r#"{"actor":"other","#, 1);
    assert_eq!(verify_offline(&fleet, &edited(&twice), &[]), 4);
    assert_eq!(verify_offline(&fleet, "", &[]), 1);
    let cut = edited(&|lines| lines.truncate(8));
    assert_eq!(
        [
            verify_offline(&fleet, &cut, &["--checkpoint", "early"]),
            verify_offline(&fleet, &cut, &["--checkpoint", "late"])
        ],
        [json!("ok"), json!(9)]
    );

    assert!(csv.contains(",\"'=HYPERLINK(\"\"x\"\"),\n你好\",") && csv.contains(",'@console,"));
    for sealed in [filtered, csv] {
        assert_eq!(verify_offline(&fleet, &sealed, &[]), "ok");
        let without =
            |word: &str| sealed.split_inclusive('\n').filter(|line| !line.contains(word)).collect::<String>();
        for forged in [
            sealed.replace("u3", "u9"),
            without("u3"),
            without("log_reached_seq"),
            sealed
                .replace("exported_by\":\"admin", "exported_by\":\"other")
                .replace("exported_by\"\":\"\"admin", "exported_by\"\":\"\"other"),
        ] {
            assert_ne!(verify_offline(&fleet, &forged, &[]), "ok");
        }
    }
}

#[test]
fn the_chain_still_verifies_after_pruning() {
    let fleet = Fleet::of(0);
    save(&fleet, "key", "key.pem");
    save(&fleet, "checkpoint", "pruned");
    for round in 0..2 {
        add_users(&fleet, round * 3..round * 3 + 3);
        fleet.api.list("/audit");
        std::thread::sleep(std::time::Duration::from_millis(2100));
        fleet.cli(&["retention", "--audit", "2s"]).ok();
        eventually("the old entries are pruned", || {
            fleet.api.list("/audit?text=u0").is_empty() && fleet.api.list("/audit?text=u3").is_empty()
        });
        fleet.cli(&["retention", "--audit", "0"]).ok();
        assert!(verify(&fleet, &[])["first_seq"].as_i64().unwrap() > 3);
    }
    let export = fleet.cli(&["audit", "export"]).stdout;
    assert_eq!(verify_offline(&fleet, &export, &[]), "ok");
    assert_ne!(verify_offline(&fleet, &export, &["--checkpoint", "pruned"]), "ok");
    let (first, rest) = export.split_once('\n').unwrap();
    assert_eq!(verify_offline(&fleet, rest, &[]), serde_json::from_str::<Value>(first).unwrap()["seq"]);
}

#[test]
fn refusals_are_found_by_host_and_hold_no_password() {
    let fleet = Fleet::of(2);
    let deep = format!(r#"{{"target": {}1{}}}"#, "[".repeat(125), "]".repeat(125));
    assert_eq!(fleet.api.try_send("POST", "/jobs", &deep).unwrap().status, 400);
    fleet.api.post("/users", json!({"name": "a", "pasword": "hunter2"})).refused(400, "pasword");
    fleet.api.post("/users", json!({"name": "a", "password": 31415926535u64})).refused(400, "password");
    fleet.user("ann", &[]).post("/jobs", Api::shell("h1,h2", "true", NONE)).refused(403, "run");
    fleet.api.run("*", "true", NONE);
    assert_eq!(column(&fleet.api.list("/audit?host=h2&action=job.create"), "outcome"), "ok refused");
    assert_eq!(fleet.api.list("/audit?outcome=refused&text=invalid").len(), 3);
    let log = fleet.api.get("/audit/export").text();
    assert!(!log.contains("hunter2") && !log.contains("31415926535"));
}

#[test]
fn a_writer_to_the_database_gains_no_access_and_prunes_no_entries() {
    let mut fleet = Fleet::start(Setup { on_postgres: true, ..Setup::default() });
    let ann = fleet.user("ann", &[json!({"role": "viewer"})]);
    fleet.cli(&["retention", "--audit", "777s"]).ok();
    fleet.postgres.as_ref().unwrap().execute(
        "UPDATE grants SET document = replace(document, 'viewer', 'admin');
         UPDATE settings SET document = replace(document, ':777', ':1')",
    );
    fleet.restart();
    ann.with_header("x-new", "connection").get("/users").refused(403, "permission");
    assert_eq!(fleet.api.get("/settings").ok()["audit_retention_s"], 0);
}

#[test]
fn an_auditor_of_one_host_does_not_read_an_earlier_host_of_its_name() {
    let mut fleet = Fleet::of(1);
    fleet.api.run("h1", "echo earlier", NONE);
    fleet.cli(&["host", "rm", "h1"]).ok();
    fleet.cli(&["retention", "--jobs", "1s"]).ok();
    eventually("the job is pruned", || fleet.api.list("/jobs").is_empty());
    fleet.agents.clear();
    std::fs::remove_dir_all(fleet.path("h1")).unwrap();
    fleet.add(&["h1"], &[]);
    fleet.cli(&["host", "label", "h1", "team=b"]).ok();
    let ann = fleet.user("ann", &[json!({"role": "auditor", "hosts": "team=b"})]);
    eventually("the earlier host is forgotten", || !ann.list("/audit").is_empty());
    // Waiting for the host may have asked for it a moment too soon.
    assert_eq!(column(&ann.list("/audit"), "action").replace(" host.read", ""), "host.label host.enrol");
}
