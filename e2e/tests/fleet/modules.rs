//! Writing, publishing and replacing modules, in each language and on its real runtime.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

/// Returns the first execution.
#[track_caller]
pub fn call(api: &Api, host: &str, module: &str, params: Value) -> Value {
    let job = api.post("/jobs?wait=120", json!({"target": host, "module": module, "params": params})).ok();
    job["executions"]["items"][0].clone()
}

#[track_caller]
pub fn edit(fleet: &Fleet, file: &str, from: &str, to: &str) {
    let text = fs::read_to_string(fleet.path(file)).unwrap();
    assert!(text.contains(from), "{text}");
    fs::write(fleet.path(file), text.replace(from, to)).unwrap();
}

/// Makes a folder with these files, and a manifest that ends with `more`.
pub fn write_module(fleet: &Fleet, name: &str, language: &str, more: &str, files: &[(&str, &str)]) {
    fs::create_dir_all(fleet.path(name)).unwrap();
    let manifest = format!("name = '{name}'\nversion = '1'\nlanguage = '{language}'\n{more}");
    fs::write(fleet.path(name).join("module.toml"), manifest).unwrap();
    for (file, text) in files {
        fs::write(fleet.path(name).join(file), fleet.here(text)).unwrap();
    }
}

#[track_caller]
pub fn publish(fleet: &Fleet, name: &str, language: &str, more: &str, files: &[(&str, &str)]) {
    write_module(fleet, name, language, more, files);
    fleet.cli(&["module", "publish", name]).ok();
}

pub fn service_account(fleet: &Fleet, name: &str, hosts: &str) {
    fleet.api.post("/users", json!({"name": name, "service": true})).ok();
    fleet
        .api
        .post("/grants", json!({"user": name, "role": "operator", "hosts": hosts, "run_as": ["*"]}))
        .ok();
}

/// `change` makes the Worker add `!` to its result.
fn lives_its_whole_life(language: &str, worker: &str, change: [&str; 2]) {
    let fleet = Fleet::of(1);
    let api = &fleet.api;
    fleet.cli(&["module", "new", "m", "--language", language]).ok();
    let tried = fleet.cli(&["module", "test", "m", "text=é \"$x\""]);
    assert!(tried.stderr.contains(r#"record: {"text":"é \"$x\""}"#), "{}", tried.stderr);
    assert_eq!(tried.ok().trim(), "é \"$x\"");
    fleet.cli(&["module", "publish", "m"]).ok();
    // The same source is the same package.
    fleet.cli(&["module", "publish", "m"]).ok();
    assert!(fleet.host("h1")["facts"]["runtimes"].as_str().unwrap().contains(language));

    edit(&fleet, &format!("m/{worker}"), change[0], change[1]);
    edit(&fleet, "m/module.toml", "0.1.0", "0.2.0");
    edit(&fleet, "m/module.toml", "@hourly", "* * * * * *");
    let (is_over, counts) = (AtomicBool::new(false), [0, 0].map(AtomicUsize::new));
    std::thread::scope(|scope| {
        let load = || {
            while !is_over.load(Ordering::Relaxed) {
                let result = call(api, "h1", "m", json!({"text": "a"}));
                let is_new = result["module_version"] == "0.2.0";
                assert_eq!(
                    (&result["state"], &result["stdout"]),
                    (&json!("succeeded"), &json!(if is_new { "a!" } else { "a" })),
                    "{result}"
                );
                counts[usize::from(is_new)].fetch_add(1, Ordering::Relaxed);
                sleep_s(0.02);
            }
        };
        let callers = [(); 3].map(|()| scope.spawn(load));
        let await_more = |version: usize| {
            let before = counts[version].load(Ordering::Relaxed);
            while counts[version].load(Ordering::Relaxed) < before + 10
                && !callers.iter().any(|caller| caller.is_finished())
            {
                sleep_s(0.02);
            }
        };
        await_more(0);
        let mut codes = vec![fleet.cli(&["module", "publish", "m"]).code];
        if codes == [0] {
            await_more(1);
            codes.push(fleet.cli(&["module", "activate", "m", "0.1.0"]).code);
            await_more(0);
        }
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(codes, [0, 0]);
    });
    assert_eq!(
        api.list("/modules/m/records").len(),
        counts.map(AtomicUsize::into_inner).iter().sum::<usize>()
    );

    let judged = call(api, "h1", "m", json!({"text": "fail"}));
    assert_eq!(
        (&judged["state"], &judged["exit_code"], &judged["error"]),
        (&json!("failed"), &json!(0), &json!("the text is \"fail\""))
    );

    fleet.cli(&["module", "activate", "m", "0.2.0"]).ok();
    assert!(api.list("/crons").is_empty());
    service_account(&fleet, "bot", "h1");
    fleet.cli(&["module", "tasker", "m", "--account", "bot"]).ok();
    eventually("the Tasker's queue has run", || {
        api.list("/modules/m/records")[0]["data"]["text"] == "hello!"
    });
    assert_eq!(api.list("/queues")[0]["owner"], "bot");
}

#[test]
fn shell() {
    lives_its_whole_life("shell", "worker.sh", ["'%s'", "'%s!'"]);
}

#[test]
fn python() {
    lives_its_whole_life("python", "worker.py", ["text(\"text\")", "text(\"text\") + \"!\""]);
}

#[test]
fn java() {
    lives_its_whole_life("java", "Worker.java", ["text(\"text\")", "text(\"text\") + \"!\""]);
}

#[test]
fn csharp() {
    lives_its_whole_life("csharp", "Worker.cs", ["Text(\"text\")", "Text(\"text\") + \"!\""]);
}

#[test]
fn the_bundled_modules_work() {
    let fleet = Fleet::of(1);
    for name in ["health", "service", "logsearch", "check"] {
        fleet.cli(&["module", "new", name, "--bundled"]).ok();
        fleet.cli(&["module", "publish", name]).ok();
    }
    let call = |module, params| call(&fleet.api, "h1", module, params);
    let crowded = call("health", json!({"max_processes": "1"}));
    assert!(
        crowded["error"].as_str().unwrap().contains("process count") && crowded["result"].is_object(),
        "{crowded}"
    );
    assert_eq!(fleet.api.list("/modules/health/records?host=h1").len(), 1);
    fs::write(fleet.path("é.log"), "one\ntwo\n").unwrap();
    let found = call("logsearch", json!({"files": fleet.here("@/é*.log"), "pattern": "^t"}));
    assert!(
        found["result"].to_string().contains("two") && !found["result"].to_string().contains("\"one\""),
        "{found}"
    );
    assert_eq!(call("check", json!({"url": format!("{}/healthz", fleet.api.url)}))["state"], "succeeded");
    assert_eq!(
        call("check", json!({"host": "127.0.0.1", "port": free_port().to_string()}))["state"],
        "failed"
    );
    assert_eq!(call("service", json!({"name": "--help"}))["state"], "failed");
}

#[test]
fn a_version_never_changes_goes_to_some_hosts_first_and_sees_its_calls_out() {
    let fleet = Fleet::of(2);
    let params = "[params.count]\ntype = 'integer'\ndefault = 1\n";
    publish(
        &fleet,
        "m",
        "shell",
        params,
        &[("worker.sh", &format!("{}\r\necho old $DROVER_PARAM_COUNT\r\n", gate("go")))],
    );
    fleet.cli(&["module", "publish", "m"]).ok();
    let job =
        |params: Value| fleet.api.post("/jobs", json!({"target": "*", "module": "m", "params": params}));
    job(json!({"count": "many"})).refused(400, "a whole number");
    job(json!({"cuont": "1"})).refused(400, "no parameter `cuont`");
    let early = job(json!({})).ok();
    fleet.await_states(id(&early), "running running");

    edit(&fleet, "m/worker.sh", "old", "new");
    assert!(fleet.cli(&["module", "publish", "m"]).stderr.contains("raise `version`"));
    edit(&fleet, "m/module.toml", "'1'", "'2'");
    fleet.cli(&["module", "publish", "m", "--hosts", "h2"]).ok();
    let late = job(json!({"count": "2"})).ok();
    open(&fleet, "go");
    let shown = |job: &Value, field| {
        column(fleet.api.wait(id(job))["executions"]["items"].as_array().unwrap(), field)
    };
    assert_eq!([shown(&early, "stdout"), shown(&early, "module_version")], ["old 1\n old 1\n", "1 1"]);
    assert_eq!([shown(&late, "stdout"), shown(&late, "module_version")], ["old 2\n new 2\n", "1 2"]);

    let queue = json!({"params": {"count": {"default": "7"}, "other": {"default": "x"}}, "steps": [{"id": "a", "target": "h1", "module": "m"}]});
    assert_eq!(fleet.api.post("/queues?wait=60", queue).ok()["state"], "succeeded");
    assert_eq!(shown(&fleet.api.list("/jobs")[0], "stdout"), "old 7\n");
    fs::write(
        fleet.path("q.yaml"),
        "steps:\n  - {id: a, target: h1, module: m}\n  - {id: b, target: h1, module: nn}",
    )
    .unwrap();
    assert!(
        fleet
            .cli(&["queue", "submit", "q.yaml"])
            .stderr
            .contains("line 3: step `b`: there is no module `nn`")
    );
    for entry in
        fs::read_dir(fleet.path("h1")).unwrap().flatten().filter(|entry| entry.file_name() != "modules")
    {
        assert_eq!(entry.metadata().unwrap().mode() & 0o077, 0, "{entry:?} is open to other users");
    }
    fleet.cli(&["module", "deactivate", "m"]).ok();
    job(json!({})).refused(400, "no version of `m` is active");
}

#[test]
fn a_worker_can_be_published_by_grant_and_a_processor_only_by_an_admin() {
    let fleet = Fleet::of(1);
    fleet.user("dev", &[json!({"role": "publisher", "modules": ["mine"]})]);
    let token = fleet.cli(&["token", "create", "--user", "dev"]).ok();
    let publish = |name, files: &[(&str, &str)]| {
        write_module(&fleet, name, "shell", "", files);
        Fleet::finish(fleet.drover(&["module", "publish", name]).env("DROVER_TOKEN", token.trim()), "")
    };
    publish("mine", &[("worker.sh", "id -un")]).ok();
    assert!(publish("theirs", &[("worker.sh", "true")]).stderr.contains("may not publish `theirs`"));
    assert!(publish("mine", &[("processor.sh", "true")]).stderr.contains("manage_modules"));
    let narrow = fleet
        .user("narrow", &[json!({"role": "operator", "hosts": "*", "modules": ["mine"], "run_as": ["*"]})]);
    assert_eq!(call(&narrow, "h1", "mine", NONE)["state"], "succeeded");
    narrow.post("/jobs", Api::shell("h1", "true", NONE)).refused(403, "may not run");
}

#[test]
fn an_approval_covers_one_version() {
    let fleet = Fleet::of(1);
    publish(&fleet, "m", "shell", "", &[("worker.sh", "echo old")]);
    fleet.cli(&["approval-rule", "set", "second", "--hosts", "h1"]).ok();
    let job = fleet.api.post("/jobs", json!({"target": "h1", "module": "m"})).ok();
    let queue =
        fleet.api.post("/queues", json!({"steps": [{"id": "a", "target": "h1", "module": "m"}]})).ok();
    edit(&fleet, "m/worker.sh", "old", "new");
    edit(&fleet, "m/module.toml", "'1'", "'2'");
    fleet.cli(&["module", "publish", "m"]).ok();
    let approver = approvals::person(&fleet, "bea");
    approver.post(&format!("/jobs/{}/approve", id(&job)), NONE).ok();
    assert_eq!(fleet.api.wait(id(&job))["executions"]["items"][0]["stdout"], "old\n");
    assert_eq!(
        approver.post(&format!("/queues/{}/approve?wait=60", id(&queue)), NONE).ok()["state"],
        "failed"
    );
    assert_eq!(fleet.api.list("/jobs").len(), 1);
}

#[test]
fn a_host_runs_a_module_by_itself_and_follows_a_new_version() {
    let mut fleet = Fleet::of(1);
    publish(
        &fleet,
        "m",
        "shell",
        "",
        &[("worker.sh", "echo old >> @/runs"), ("processor.sh", r#"echo '{"record": {}}'"#)],
    );
    fleet
        .api
        .post(
            "/crons",
            json!({"rule": "* * * * * *", "mode": "agent", "job": {"target": "h1", "module": "m"}}),
        )
        .ok();
    crons::await_more(&fleet, "runs", 1);
    edit(&fleet, "m/worker.sh", "old", "new");
    edit(&fleet, "m/module.toml", "'1'", "'2'");
    fleet.cli(&["module", "publish", "m"]).ok();
    eventually("the new version runs", || fleet.lines("runs").last().unwrap() == "new");
    fleet.scheduler.kill();
    crons::await_more(&fleet, "runs", 2);
    let runs = fleet.lines("runs").len();
    fleet.restart();
    eventually("each run has its record", || fleet.api.list("/modules/m/records").len() >= runs);
    assert_eq!(fleet.api.list("/modules/m/records")[0]["module_version"], "2");
}

#[test]
fn a_host_keeps_only_so_many_packages_and_fetches_an_old_one_again() {
    let fleet = Fleet::of(1);
    for number in 0..24 {
        publish(&fleet, &format!("m{number}"), "shell", "", &[("worker.sh", "true")]);
        assert_eq!(call(&fleet.api, "h1", &format!("m{number}"), NONE)["state"], "succeeded");
    }
    assert_eq!(fs::read_dir(fleet.path("h1/modules")).unwrap().count(), 21);
    assert_eq!(call(&fleet.api, "h1", "m0", NONE)["state"], "succeeded");
}
