//! The `drover` command as people and scripts use it.

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

#[test]
fn results_are_grouped_and_the_exit_status_is_honest() {
    let fleet = Fleet::of(3);
    let run = fleet.cli(&[
        "run",
        "*",
        "--",
        "echo",
        "same;",
        "[ $DROVER_HOST != h1 ] || { echo odd >&2; exit 4; }",
    ]);
    assert_eq!(
        (run.code, run.stdout.as_str()),
        (1, "h2, h3 (2): succeeded\n  same\nh1: failed, exit 4\n  same\n! odd\n")
    );
    assert_eq!(fleet.cli(&["call", "h1", "ping"]).ok(), "pong");
    assert_eq!(
        fleet
            .cli(&["run", "h1,h2", "--batch", "1", "--follow", "--", "printf 'a\\nb'"])
            .ok()
            .lines()
            .filter(|line| line.starts_with("h2: "))
            .collect::<Vec<_>>(),
        ["h2: a", "h2: b"]
    );

    let job = fleet.cli(&["run", "h1", "--async", "--reason", "a test", "--", "exit 9"]).ok();
    let waited = fleet.cli(&["job", "wait", &job, "--json"]);
    assert_eq!(
        (waited.code, serde_json::from_str::<Value>(&waited.stdout).unwrap()),
        (1, fleet.api.job(&job))
    );
    assert!(fleet.cli(&["job", "show", &job]).ok().contains("a test"));
    assert_eq!(fleet.cli(&["job", "list", "--state", "failed"]).ok().lines().count(), 3);
    assert_eq!(fleet.cli(&["job", "retry", &job]).code, 1);
    for usage in [
        &["job", "show", "nope"][..],
        &["call", "h1", "nope"],
        &["run", "h1", "--timeout", "soon", "--", "true"],
        &["run", "h1", "--batch", "0", "--", "true"],
    ] {
        assert_eq!(fleet.cli(usage).code, 2, "{usage:?}");
    }
    assert!(fleet.cli(&["completions", "bash"]).ok().contains("--deliver-within"));
}

#[test]
fn a_script_runs_however_it_was_saved_or_is_refused_with_the_cause() {
    let fleet = Fleet::of(1);
    let run = |bytes: &[u8]| {
        std::fs::write(fleet.path("script"), bytes).unwrap();
        fleet.cli(&["run", "h1", "--script", "script", "--param", "who=世界"])
    };
    assert_eq!(
        run("\u{feff}#!/bin/sh -e\r\necho 你好 \\\r\n$DROVER_PARAM_WHO\r\n".as_bytes()).ok(),
        "你好 世界"
    );
    for (bytes, cause) in [
        (&b"echo \xc4\xe3"[..], "not UTF-8"),
        (b"e\0c\0h\0o\0", "UTF-16"),
        (b"# a note\rexit 1\r", "CR alone"),
        (b"#!/no/such/shell\ntrue", "/no/such/shell"),
    ] {
        let refused = run(bytes);
        assert!(refused.code != 0 && refused.stderr.contains(cause), "{refused:?}");
    }
}

#[test]
fn login_is_remembered_for_that_scheduler_alone() {
    let fleet = Fleet::of(0);
    Fleet::finish(&mut fleet.drover(&["user", "add", "ann", "--password"]), "correct horse\n").ok();
    let saved = |arguments: &[&str], input| {
        Fleet::finish(fleet.drover(arguments).env_remove("DROVER_URL").env_remove("DROVER_TOKEN"), input)
    };
    assert_eq!(saved(&["login", &fleet.api.url, "--user", "ann"], "wrong horse\n").code, 2);
    saved(&["login", &fleet.api.url, "--user", "ann"], "correct horse\n").ok();
    assert!(saved(&["whoami"], "").ok().starts_with("ann at"));
    let elsewhere = Fleet::finish(
        fleet
            .drover(&["whoami"])
            .env("DROVER_URL", format!("{}/other", fleet.api.url))
            .env_remove("DROVER_TOKEN"),
        "",
    );
    assert!(elsewhere.stderr.contains("set DROVER_TOKEN"));
    saved(&["logout"], "").ok();
    assert_eq!((saved(&["whoami"], "").code, fleet.api.list("/tokens?user=ann")), (2, vec![]));
}

#[test]
fn the_demo_runs_a_command_on_five_hosts() {
    let fleet = Fleet::of(0);
    let listen = format!("127.0.0.1:{}", free_port());
    let mut demo = Process::start(
        &mut fleet.drover(&["demo", "--data", "demo", "--listen", &listen]),
        &fleet.path("demo.log"),
    );
    eventually("the demo is up", || demo.log().contains("/sign-in#"));
    let api = Api::new(&format!("http://{listen}")).with_token(&fleet.lines("demo/admin.token")[0]);
    let counts = api.wait(&api.start("*", "uname -a", NONE))["counts"].clone();
    signal(demo.pid(), nix::sys::signal::Signal::SIGTERM);
    assert_eq!((counts, demo.exit_code()), (json!({"succeeded": 5}), Some(0)));
}

#[test]
fn keys_and_tokens_work_as_a_windows_editor_saves_them() {
    let mut fleet = Fleet::of(0);
    let saved = |text: &str| format!("\u{feff}{}\r\n", text.trim());
    let key = fleet.data().join("master.key");
    std::fs::write(&key, saved(&std::fs::read_to_string(&key).unwrap())).unwrap();
    fleet.restart();
    let whoami = Fleet::finish(fleet.drover(&["whoami"]).env("DROVER_TOKEN", saved(&fleet.token)), "");
    assert!(whoami.ok().starts_with("admin"));
    let mut enrol = std::process::Command::new(binary("drover-agent"));
    enrol.args(["--enrol", "--name=h1", "--join", &saved(&fleet.join_token(json!({}))), "--data"]);
    Fleet::finish(enrol.arg(fleet.path("h1")), "").ok();
    assert_eq!(fleet.host("h1")["name"], "h1");
}

#[test]
fn the_server_takes_a_config_file_and_serves_https_with_a_certificate_from_its_own_ca() {
    let fleet = Fleet::of(0);
    let port = free_port();
    let config = format!("data = 'tls'\nlisten = '0.0.0.0:{port}'\nthrift_listen = '127.0.0.1:0'\n");
    std::fs::write(fleet.path("drover.toml"), config).unwrap();
    let server =
        Process::start(&mut fleet.drover(&["server", "--config", "drover.toml"]), &fleet.path("tls.log"));
    eventually("it is up", || server.log().contains("Sign in once, within a day, at https://"));
    let whoami = |ca: &str| {
        let mut drover = fleet.drover(&["whoami"]);
        Fleet::finish(
            drover
                .env("DROVER_URL", format!("https://127.0.0.1:{port}"))
                .env("DROVER_TOKEN", &fleet.lines("tls/admin.token")[0])
                .env("DROVER_CA", ca),
            "",
        )
    };
    assert!(whoami("tls/ca.pem").ok().starts_with("admin"));
    assert!(whoami("scheduler/ca.pem").stderr.contains("certificate"));
    for secret in ["admin.token", "master.key", "drover.db"] {
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&fleet.path("tls").join(secret).metadata().unwrap()) & 0o777,
            0o600
        );
    }
    assert!(
        fleet.cli(&["server", "--config", "drover.toml"]).stderr.contains("another scheduler is running")
    );
}

#[test]
fn a_database_is_not_opened_without_its_own_key() {
    let mut fleet = Fleet::of(0);
    fleet.scheduler.kill();
    let start = || {
        fleet
            .cli(&[
                "server",
                "--data=scheduler",
                "--key-file=other.key",
                "--listen=127.0.0.1:0",
                "--thrift-listen=127.0.0.1:0",
            ])
            .stderr
    };
    assert!(start().contains("needs its key file"));
    std::fs::write(fleet.path("other.key"), "ab".repeat(32)).unwrap();
    assert!(start().contains("is not this database's key"));
}
