//! Backup and restore.

use std::fs;

use drover_e2e::*;
use serde_json::json;

use crate::*;

on_both!(an_old_backup_brings_all_back_and_runs_nothing_again);

fn an_old_backup_brings_all_back_and_runs_nothing_again(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { hosts: 2, on_postgres, ..Setup::default() });
    let api = fleet.api.clone();
    let note = |name: &str| fleet.here(&format!("echo {name} >> @/ran"));
    let held = |name: &str| format!("{}; {}", fleet.here(&gate("go")), note(name));
    let finished = api.run("h1", "printf 'kept \\377'", NONE)["job_id"].as_str().unwrap().to_owned();
    api.send("PUT", "/secrets/word", json!({"value": "sesame", "hosts": "*"})).ok();
    modules::publish(&fleet, "greet", "shell", "", &[("worker.sh", "echo hello")]);
    let viewer = fleet.user("viewer", &[json!({"role": "viewer"})]);
    let batched = api.start("*", &held("batch"), json!({"batch": "1"}));
    let steps = json!({"steps": [{"id": "a", "target": "h2", "run": held("a")}, {"id": "b", "target": "h2", "run": note("b"), "needs": ["a"]}]});
    let queue = api.post("/queues", steps).ok();
    for mode in ["scheduler", "agent"] {
        api.post(
            "/crons",
            crons::cron(
                &fleet,
                "h1",
                &fleet.here("echo >> @/fired"),
                json!({"name": mode, "rule": "* * * * * *", "mode": mode}),
            ),
        )
        .ok();
    }
    fleet.join_token(NONE);
    fleet.await_states(&batched, "running pending");
    assert!(fleet.cli(&["backup", "old.backup"]).stderr.contains("master.key, is not in the backup"));
    assert_eq!(fleet.cli(&["backup", "old.backup"]).code, 2, "it replaces no file");
    open(&fleet, "go");
    api.wait(&batched);
    assert_eq!(api.get(&format!("/queues/{}?wait=60", id(&queue))).ok()["state"], "succeeded");
    assert_eq!(fleet.lines("ran").len(), 4);

    fleet.scheduler.kill();
    let (data, lost) = (fleet.scheduler.data.clone(), fleet.path("lost"));
    fs::rename(&data, &lost).unwrap();
    let empty = on_postgres.then(Postgres::start);
    let mut flags = vec![
        format!("--data={}", data.display()),
        format!("--key-file={}", lost.join("master.key").display()),
    ];
    flags.extend(empty.as_ref().map(|empty| format!("--database={}", empty.url())));
    let restore =
        [&["restore", "old.backup"][..], &flags.iter().map(String::as_str).collect::<Vec<_>>()].concat();
    let report = fleet.cli(&restore).ok();
    // The batch and the step have three. Any further job is a cron's run that the backup caught.
    let jobs = report.split_once("the hosts of: ").unwrap().1.lines().next().unwrap().split(", ").count();
    let count = format!("- {} open executions now lost", 3 + (jobs - 2));
    for part in [&*count, &batched, id(&queue), "agent, scheduler", "1 join token"] {
        assert!(report.contains(part), "{report}");
    }
    assert_eq!(fleet.cli(&restore).code, 1, "it replaces no database");
    fleet.scheduler.flags.retain(|flag| !flag.starts_with("--data"));
    fleet.scheduler.flags.extend(flags);
    fleet.restart();

    let api = &fleet.api;
    assert_eq!(api.get(&format!("/jobs/{finished}/executions/h1/stdout")).body, b"kept \xff");
    assert_eq!(api.run("h1", "[ $W = sesame ]", json!({"secrets": {"W": "word"}}))["state"], "succeeded");
    assert_eq!(modules::call(api, "h2", "greet", json!({}))["stdout"], "hello\n");
    assert_eq!(viewer.list("/hosts").len(), 2);
    assert_eq!(api.states(&batched), "lost lost");
    assert_eq!(api.get(&format!("/queues/{}", id(&queue))).ok()["state"], "paused");
    sleep_s(1.5);
    let fired = fleet.lines("fired").len();
    sleep_s(2.5);
    assert_eq!((fleet.lines("fired").len(), fleet.lines("ran").len()), (fired, 4));
    fleet.cli(&["audit", "verify"]).ok();
    assert_eq!(api.list("/audit?action=console.restore").len(), 1);
    fleet.cli(&["cron", "resume", "agent"]).ok();
    eventually("a resumed cron fires", || fleet.lines("fired").len() > fired);
}

#[test]
fn a_backup_under_load_is_whole_and_a_bad_one_or_a_wrong_key_restores_nothing() {
    let fleet = Fleet::of(1);
    let data = fleet.scheduler.data.to_str().unwrap();
    std::thread::scope(|scope| {
        let backup = scope.spawn(|| fleet.cli(&["backup", "good", "--data", data]).ok());
        while !backup.is_finished() {
            fleet.api.run("h1", "true", NONE);
        }
    });
    let (good, key) = (fs::read(fleet.path("good")).unwrap(), format!("{data}/master.key"));
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    fs::write(fleet.path("other.key"), "ab".repeat(32)).unwrap();
    for (bytes, key, cause) in [
        (&good[..good.len() - 1], &*key, "damaged or cut short"),
        (&flipped, &key, "damaged or cut short"),
        (b"some text, and no backup", &key, "not a backup"),
        (b"", &key, "not a backup"),
        (&good, "other.key", "is not this database's key"),
        (&good, "missing.key", "the key file is not in a backup"),
    ] {
        fs::write(fleet.path("tried"), bytes).unwrap();
        let refusal = fleet.cli(&["restore", "tried", "--data", "new", "--key-file", key]);
        assert!(refusal.code != 0 && refusal.stderr.contains(cause), "{refusal:?}");
        assert_eq!(fs::read_dir(fleet.path("new")).unwrap().count(), 1, "only the lock is there");
    }
    assert!(fleet.cli(&["restore", "good", "--data", data]).stderr.contains("stop the scheduler first"));
    assert!(fleet.cli(&["backup", "none", "--data", "nowhere"]).stderr.contains("does not exist"));
    fleet.cli(&["restore", "good", "--data", "new", "--key-file", &key]).ok();
    let mut restored = Scheduler::start(fleet.path("new"), vec![format!("--key-file={key}")], false, None);
    restored.await_ready();
    Fleet::finish(fleet.drover(&["audit", "verify"]).env("DROVER_URL", &restored.url), "").ok();
}
