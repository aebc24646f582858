//! The Windows agent, under Wine.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use drover_e2e::*;
use serde_json::{Value, json};

use crate::wine::{Wine, on_z};
use crate::*;

fn host(locale: &'static str) -> (Fleet, Wine) {
    let fleet = Fleet::of(0);
    let mut wine = Wine::start(&fleet, locale);
    wine.add(&fleet, "win");
    (fleet, wine)
}

fn call(fleet: &Fleet, module: &str, params: Value) -> Value {
    let job = json!({"target": "win", "module": module, "params": params});
    fleet.api.post("/jobs?wait=120", job).ok()["executions"]["items"][0].clone()
}

/// A script, with `@` for the fleet's folder. Returns the command that runs it.
fn python(fleet: &Fleet, name: &str, text: &str) -> String {
    fs::write(
        fleet.path(name),
        format!("import os, subprocess, sys, time\n{}", text.replace('@', &format!("Z:{}", fleet.here("@")))),
    )
    .unwrap();
    format!("python {}", on_z(&fleet.path(name)))
}

fn waiting(fleet: &Fleet) -> String {
    format!(
        "echo a& {}& echo b",
        python(fleet, "wait.py", "while not os.path.exists('@/go'): time.sleep(0.1)")
    )
}

fn is_ticking(fleet: &Fleet, file: &str) -> bool {
    let before = fleet.lines(file).len();
    std::thread::sleep(std::time::Duration::from_secs(2));
    fleet.lines(file).len() > before
}

#[test]
fn commands_give_their_true_exit_codes_and_their_trees_end() {
    let (fleet, wine) = host("en_US");
    let run = |command: &str| fleet.api.run("win", command, NONE);
    let facts = &fleet.host("win")["facts"];
    assert_eq!([&facts["os"], &facts["code_page"]], ["windows", "437"]);
    assert!(
        ["boot_id", "memory_bytes", "user", "distribution"].iter().all(|name| facts[name].is_string()),
        "{facts}"
    );
    assert_eq!(
        fs::metadata(wine.drive_c().join("win")).unwrap().permissions().mode() & 0o007,
        0,
        "Wine shows the access list as a mode"
    );

    for code in [0, 42, 256, 3010, -1073741819] {
        assert_eq!(run(&format!("exit {code}"))["exit_code"], code);
        assert_eq!(
            call(&fleet, "shell", json!({"script": format!("#!cmd\necho x\nexit /b {code}")}))["exit_code"],
            code
        );
    }
    let both = run(r#"echo "a & b" %DROVER_HOST%& echo oops>&2"#);
    assert_eq!([&both["stdout"], &both["stderr"]], ["\"a & b\" win\r\n", "oops\r\n"]);
    assert_eq!(run("echo one\necho café")["stdout"], "one\r\ncafé\r\n");
    assert!(run("echo one\necho 你好")["error"].to_string().contains("code page, 437"));
    assert_eq!(
        call(&fleet, "shell", json!({"script": "\u{feff}@ECHO OFF\r\necho batch\r\n"}))["stdout"],
        "batch\r\n"
    );
    assert!(
        fleet.api.run("win", "echo no", json!({"run_as": "guest"}))["error"]
            .to_string()
            .contains("a Windows host cannot run commands as `guest`")
    );
    let flood = run(&python(
        &fleet,
        "flood.py",
        "sys.stdout.write('y' * 50_000_000); sys.stderr.write('END'); sys.exit(3)",
    ));
    assert_eq!(
        (&flood["exit_code"], &flood["stdout_bytes"], &flood["stderr"]),
        (&json!(3), &json!(50_000_000), &json!("END"))
    );

    python(
        &fleet,
        "tick.py",
        "while True: open(sys.argv[1], 'a').write('.\\n'); print('.', flush=True); time.sleep(0.1)",
    );
    let spawn = |file: &str, then: &str| {
        let text = format!(
            "subprocess.Popen([sys.executable, '@/tick.py', '@/{file}'], creationflags=subprocess.CREATE_NEW_PROCESS_GROUP)\n{then}"
        );
        python(&fleet, "spawn.py", &text)
    };
    assert_eq!(
        fleet.api.run("win", &spawn("timed", "time.sleep(600)"), json!({"timeout_s": 10}))["state"],
        "timed_out"
    );
    assert!(!fleet.lines("timed").is_empty() && !is_ticking(&fleet, "timed"));
    let id = fleet.api.start("win", &spawn("cancelled", "time.sleep(600)"), NONE);
    eventually("the grandchild runs", || !fleet.lines("cancelled").is_empty());
    assert_eq!(fleet.api.post(&format!("/jobs/{id}/cancel?wait=60"), NONE).ok()["state"], "cancelled");
    assert!(!is_ticking(&fleet, "cancelled"));
    assert_eq!(run(&spawn("background", ""))["state"], "succeeded");
    eventually("what was left in the background lives on", || is_ticking(&fleet, "background"));

    // Enough to have the journal replaced by a compact one.
    for _ in 0..3 {
        assert_eq!(run(&python(&fleet, "much.py", "print('z' * 600_000)"))["state"], "succeeded");
    }
    assert_eq!(run("exit 0")["state"], "succeeded");
    assert!(fs::metadata(wine.drive_c().join("win/journal")).unwrap().len() < 2 << 20);
    assert!(!wine.agents[0].log().contains("WARN"), "{}", wine.agents[0].log());
}

#[test]
fn output_is_shown_in_the_hosts_code_page_and_modules_files_and_crons_work() {
    let (mut fleet, wine) = host("zh_CN");
    assert_eq!(fleet.host("win")["facts"]["code_page"], "936");
    let said = fleet.api.run("win", "echo 你好", NONE);
    let job_id = said["job_id"].as_str().unwrap();
    assert_eq!((&said["stdout"], &said["code_page"]), (&json!("你好\r\n"), &json!(936)));
    assert_eq!(fleet.api.get(&format!("/jobs/{job_id}/executions/win/stdout")).body, b"\xc4\xe3\xba\xc3\r\n");
    assert!(fleet.cli(&["run", "win", "--follow", "--", "echo 世界"]).ok().contains("世界"));
    fleet.api.send("PUT", "/secrets/word", json!({"value": "芝麻开门", "hosts": "*"})).ok();
    assert_eq!(fleet.api.run("win", "echo %W%", json!({"secrets": {"W": "word"}}))["stdout"], "***\r\n");

    let content: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    fs::write(fleet.path("文件"), &content).unwrap();
    fleet.cli(&["put", "win", "文件", r"C:\"]).ok();
    assert!(fs::read(wine.drive_c().join("文件")).unwrap() == content);
    fleet.cli(&["get", "win", r"C:\文件", "back"]).ok();
    assert!(fs::read(fleet.path("back/win/文件")).unwrap() == content);
    fs::write(fleet.path("文件"), "short").unwrap();
    fs::set_permissions(wine.drive_c().join("文件"), PermissionsExt::from_mode(0o600)).unwrap();
    assert!(fleet.cli(&["put", "win", "文件", "C:/文件"]).ok().contains(r#""changed":true"#));
    assert_eq!(
        fs::metadata(wine.drive_c().join("文件")).unwrap().permissions().mode() & 0o007,
        0,
        "it has kept its access list"
    );
    assert!(fleet.cli(&["put", "win", "文件", "C:/文件"]).ok().contains(r#""changed":false"#));
    for (arguments, cause) in [
        (&["C:/x", "--mode=644"][..], "takes no `mode` or `owner`"),
        (&["/etc/x"], "not an absolute path on a windows host"),
    ] {
        let refused = fleet.cli(&[&["put", "win", "文件"], arguments].concat());
        assert!(refused.code == 1 && (refused.stdout + &refused.stderr).contains(cause));
    }

    for (name, language) in [("python", "python"), ("for-linux", "shell")] {
        fleet.cli(&["module", "new", name, "--language", language]).ok();
        let _ = fs::remove_file(fleet.path(name).join("worker.ps1"));
        fleet.cli(&["module", "publish", name]).ok();
    }
    for text in ["第一", "second"] {
        let called = call(&fleet, "python", json!({"text": text}));
        assert_eq!(called["stdout"], text, "{called}");
    }
    assert!(
        call(&fleet, "for-linux", json!({"text": "x"}))["error"].to_string().contains("has no worker.ps1")
    );

    let tasks = wine.drive_c().join("windows/system32/Tasks/Backups");
    let xml = "\u{feff}<Task><Triggers><BootTrigger/></Triggers><Actions><Exec><Command>备份.exe</Command></Exec></Actions></Task>";
    fs::create_dir_all(&tasks).unwrap();
    fs::write(tasks.join("Nightly"), xml.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .unwrap();
    assert_eq!(
        fleet.cli(&["host", "crontabs", "win"]).ok(),
        "\\Backups\\Nightly:\n  when BootTrigger\n  runs 备份.exe"
    );

    let job = Api::shell("win", &format!("echo x>>{}& echo 好", on_z(&fleet.path("fired"))), NONE);
    let cron = fleet
        .api
        .post("/crons", json!({"name": "local", "rule": "* * * * * *", "mode": "agent", "job": job}))
        .ok();
    eventually("the cron fires", || !fleet.lines("fired").is_empty());
    fleet.scheduler.kill();
    eventually("it fires with no scheduler", || is_ticking(&fleet, "fired"));
    let fired = fleet.lines("fired").len();
    fleet.restart();
    let succeeded = || {
        fleet
            .api
            .list(&format!("/crons/{}/runs", cron["id"].as_str().unwrap()))
            .into_iter()
            .filter(|run| run["state"] == "succeeded")
    };
    eventually("those runs are reported", || succeeded().count() >= fired);
    assert_eq!(
        fleet.api.job(succeeded().next().unwrap()["job_id"].as_str().unwrap())["executions"]["items"][0]["stdout"],
        "好\r\n"
    );
}

#[test]
fn case_21_under_wine() {
    let fleet = Fleet::of(0);
    let mut wine = Wine::start(&fleet, "en_US");
    ["h1", "h2", "h3"].iter().for_each(|name| wine.add(&fleet, name));
    fleet.check_update_and_rollback(&built("next.exe"), &built("broken.exe"), &waiting(&fleet));
    assert!(!wine.agents[1].log().contains("broken") && !wine.agents[2].log().contains("broken"));

    let id = fleet.api.start("h1", &python(&fleet, "long.py", "time.sleep(600)"), NONE);
    fleet.await_states(&id, "running");
    let boot_id = fleet.host("h1")["facts"]["boot_id"].clone();
    wine.cut_power();
    fleet.await_online("h1", false);
    wine.add(&fleet, "h1");
    fleet.await_states(&id, "lost");
    assert_eq!(fleet.host("h1")["version"], NEXT);
    assert_ne!(fleet.host("h1")["facts"]["boot_id"], boot_id);
}

#[test]
fn the_service_starts_stops_and_updates_around_a_running_command() {
    let fleet = Fleet::of(0);
    let (wine, agent) = (Wine::start(&fleet, "en_US"), on_z(&built("drover-agent.exe")));
    assert_eq!(wine.run(&[&agent, "--install-service", "--name=win", "--join=drj_cut"]), 2);
    let token = fleet.join_token(NONE);
    // Wine keeps its service database locked while it starts its own.
    eventually("the service is installed", || {
        wine.run(&[&agent, "--install-service", "--name=win", "--join", &token]) == 0
    });
    fleet.await_online("win", true);
    let id = fleet.api.start(
        "win",
        &waiting(&fleet).replace("python", &on_z(&tool("WINDOWS_PYTHON").join("python.exe"))),
        NONE,
    );
    fleet.await_states(&id, "running");
    assert_eq!(wine.run(&["net", "stop", "drover-agent"]), 0);
    fleet.await_online("win", false);
    eventually("the service starts again", || wine.run(&["net", "start", "drover-agent"]) == 0);
    fleet.await_online("win", true);
    fleet.publish("agent", &built("next.exe"), NEXT);
    assert_eq!(fleet.api.wait(&fleet.roll_out(NEXT, "win", &[]))["state"], "succeeded");
    fs::write(fleet.path("go"), "").unwrap();
    assert_eq!(fleet.api.wait(&id)["executions"]["items"][0]["stdout"], "a\r\nb\r\n");
    let log = fs::read_to_string(wine.drive_c().join("Program Files/Drover/drover-agent/agent.log")).unwrap();
    assert!(log.contains("connected as win") && log.contains("stopping; the keeper"), "{log}");
}
