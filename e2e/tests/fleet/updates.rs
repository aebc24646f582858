//! Releases, and the update of agents.

use std::fs;
use std::path::PathBuf;

use drover_e2e::*;
use drover_update::signing::{self, SigningKey};
use serde_json::{Value, json};

use crate::*;

pub fn next(program: &str) -> PathBuf {
    let path = binary(program).with_file_name("next").join(program);
    assert!(path.exists(), "{} is missing; run `cargo xtask test`", path.display());
    path
}

fn key(fleet: &Fleet, file: &str) -> SigningKey {
    SigningKey::from_seed(&hex::decode(fleet.lines(file).concat()).unwrap()).unwrap()
}

/// What replaces the fleet's release key. The new one is in `release.key` from now on.
pub fn replacement_key(fleet: &Fleet) -> Value {
    fleet.cli(&["release", "keygen", "release.key"]);
    let old = key(fleet, "release.key");
    fs::remove_file(fleet.path("release.key")).unwrap();
    let public_key = fleet.cli(&["release", "keygen", "release.key"]).ok();
    json!({"signature": old.sign(&signing::of_new_key(&public_key)), "public_key": public_key})
}

fn error_of(fleet: &Fleet, job_id: &str) -> String {
    fleet.api.wait(job_id)["executions"]["items"][0]["error"].as_str().unwrap_or("none").into()
}

#[test]
fn case_21_running_commands_outlive_an_update_and_a_broken_build_stops_at_the_first_host() {
    let mut fleet = Fleet::of(3);
    fs::write(fleet.path("broken"), "#!/bin/sh\nexit 3\n").unwrap();
    fleet.check_update_and_rollback(
        &next("drover-agent"),
        &fleet.path("broken"),
        &fleet.here(&format!("echo a; {}; echo b", gate("go"))),
    );
    assert!(
        !fleet.agents[1].process.log().contains("broken")
            && !fleet.agents[2].process.log().contains("broken")
    );
    assert!(
        fleet.agents.iter_mut().all(|agent| agent.process.status().is_none()),
        "each has kept its process id"
    );

    fleet.agents[0].kill_with_keeper();
    fleet.await_online("h1", false);
    fleet.agents[0].restart();
    fleet.await_online("h1", true);
    assert_eq!(fleet.versions(), [NEXT; 3], "the installed program starts the new build");
    let again = fleet.api.wait(&fleet.roll_out(NEXT, "h1", &[]));
    assert_eq!(again["executions"]["items"][0]["result"]["changed"], false);
    let status = fleet.api.get("/versions").ok();
    assert_eq!(status["agents"][0]["hosts"], 3);
    assert_eq!(
        column(status["agent_rollouts"].as_array().unwrap(), "summary"),
        format!("{NEXT} broken {NEXT}")
    );
    assert!(fleet.cli(&["release", "status"]).ok().contains("1 failed, 2 skipped"));
}

#[test]
fn a_build_that_hangs_or_is_not_what_it_claims_is_rolled_back() {
    let fleet = Fleet::of(1);
    let before = fleet.versions();
    fleet.publish_script("agent", "hangs", "echo $$ > @/hung; exec sleep 600");
    assert!(
        error_of(&fleet, &fleet.roll_out("hangs", "h1", &["--within", "2s"]))
            .ends_with("not back at work within 2 s")
    );
    assert!(!is_alive(fleet.lines("hung")[0].parse().unwrap()));
    fs::write(fleet.path("noise"), "no program").unwrap();
    fleet.publish("agent", &fleet.path("noise"), "noise");
    assert!(error_of(&fleet, &fleet.roll_out("noise", "h1", &[])).contains("was rolled back"));
    fleet.publish("agent", &next("drover-agent"), "mislabelled");
    assert!(
        error_of(&fleet, &fleet.roll_out("mislabelled", "h1", &[]))
            .ends_with(&format!("it says that it is version {NEXT}"))
    );
    assert_eq!(
        (fleet.versions(), &fleet.api.run("h1", "echo fine", NONE)["stdout"]),
        (before, &json!("fine\n"))
    );
}

#[test]
fn a_power_cut_at_any_point_of_the_swap_leaves_a_host_that_works_and_a_true_report() {
    let mut fleet = Fleet::of(0);
    fleet.publish("agent", &next("drover-agent"), NEXT);
    type Point = (&'static str, fn(&Agent) -> bool);
    let points: [Point; 4] = [
        ("fetching", |agent| agent.data.join("builds").exists()),
        ("proposed", |agent| agent.data.join("update.json").exists()),
        ("on-trial", |agent| agent.data.join("builds/rehearsal").exists()),
        ("named", |agent| {
            fs::read_to_string(agent.data.join("update.json"))
                .is_ok_and(|state| !state.contains(r#""current": null"#))
        }),
    ];
    for (at, (name, has_reached)) in points.into_iter().enumerate() {
        fleet.add(&[name], &[]);
        let id = fleet.roll_out(NEXT, name, &[]);
        eventually(&format!("the update is {name}"), || has_reached(&fleet.agents[at]));
        fleet.agents[at].kill_with_keeper();
        fleet.agents[at].restart();
        fleet.api.wait(&id);
        assert_eq!(fleet.api.run(name, "echo fine", json!({"deliver_within_s": 60}))["stdout"], "fine\n");
        let (state, is_new) = (fleet.api.states(&id), fleet.host(name)["version"] == NEXT);
        assert!(state == "lost" || (state == "succeeded") == is_new, "{name}: {state}");
        assert!(is_new || name != "named");
        assert_eq!(fleet.api.wait(&fleet.roll_out(NEXT, name, &[]))["state"], "succeeded");
        assert_eq!(fleet.host(name)["version"], NEXT);
    }

    let agent = &mut fleet.agents[0];
    agent.kill_with_keeper();
    for build in fs::read_dir(agent.data.join("builds")).unwrap() {
        let _ = fs::remove_file(build.as_ref().unwrap().path().join("drover-agent"));
        fs::write(build.unwrap().path().join("drover-agent"), "torn").unwrap();
    }
    agent.restart();
    eventually("the installed program runs in place of a damaged build", || {
        fleet.host("fetching")["version"] != NEXT
    });
}

#[test]
fn a_wrong_signature_platform_or_key_is_refused_before_anything_is_replaced() {
    let fleet = Fleet::of(1);
    let (api, pin) = (&fleet.api, fleet.agents[0].data.join("release.pub"));
    fleet.publish_script("agent", "2", "touch @/ran");
    let release = &api.list("/releases")[0];
    let request = |field: &str, value: &str| {
        let mut input = json!({"component": "agent", "version": "2", "platform": release["platform"], "digest": release["digest"], "signature": release["signature"]});
        input[field] = value.into();
        api.post("/releases", input)
    };
    let other_file = api.post("/files", json!("other")).ok()["digest"].as_str().unwrap().to_owned();
    for (field, value) in [
        ("version", "3"),
        ("platform", "linux-mips"),
        ("component", "server"),
        ("digest", &other_file),
        ("signature", "00"),
    ] {
        request(field, value).refused(400, "the signature is not by the release key");
    }
    let for_windows = [
        "release",
        "publish",
        "/bin/sh",
        "--component=agent",
        "--version=4",
        "--key=release.key",
        "--platform=windows-x86_64",
    ];
    assert!(fleet.cli(&for_windows).stderr.contains("the file is a program for linux-"));
    assert!(
        fleet
            .try_publish("agent", "/bin/sh".as_ref(), "2")
            .stderr
            .contains("another file has been published as version 2")
    );
    fleet
        .cli(&[
            "release",
            "publish",
            "build-2",
            "--component=agent",
            "--version=5",
            "--key=release.key",
            "--platform=windows-x86_64",
        ])
        .ok();
    assert!(
        fleet
            .cli(&["release", "rollout", "5", "h1"])
            .stderr
            .contains("there is no agent release 5 for linux-")
    );

    let stranger = fleet.cli(&["release", "keygen", "stranger.key"]).ok();
    api.post("/release-keys", json!({"public_key": stranger}))
        .refused(403, "replacing it takes its signature");
    assert_eq!(fleet.cli(&["release", "rotate", "stranger.key", "--key", "stranger.key"]).code, 2);
    assert_eq!(fleet.cli(&["release", "keygen", "release.key"]).code, 2, "a key is never overwritten");

    // As a host sees a scheduler that someone has given a key of their own.
    eventually("the host pins the key", || pin.exists());
    let genuine = fs::read(&pin).unwrap();
    fs::write(&pin, &stranger).unwrap();
    assert!(
        error_of(&fleet, &fleet.roll_out("2", "h1", &[]))
            .contains("not signed by the key that is pinned here")
    );
    assert!(!fleet.path("ran").exists() && !fleet.agents[0].data.join("builds").exists());

    fs::write(&pin, genuine).unwrap();
    fleet.cli(&["release", "rotate", "stranger.key", "--key", "release.key"]).ok();
    assert!(fleet.cli(&["release", "rollout", "2", "h1"]).stderr.contains("publish it again"));
    fs::write(
        fleet.path("release.key"),
        format!("\u{feff}{}\r\n", fleet.lines("stranger.key")[0].to_uppercase()),
    )
    .unwrap();
    fleet.publish_script("agent", "2", "touch @/ran");
    assert!(error_of(&fleet, &fleet.roll_out("2", "h1", &[])).contains("was rolled back"));
    assert!(fleet.path("ran").exists());
    assert_eq!(fs::read_to_string(pin).unwrap().trim(), stranger);
}

#[test]
fn an_update_is_under_grants_and_approval_rules() {
    let mut fleet = Fleet::of(2);
    fleet.agents[1].kill_with_keeper();
    fleet.await_online("h2", false);
    fleet.publish_script("agent", "2", "touch @/ran");
    let job = json!({"target": "h1", "module": "agent-update", "params": {"version": "2"}});
    let limited = fleet
        .user("limited", &[json!({"role": "operator", "hosts": "*", "modules": ["shell"], "run_as": ["*"]})]);
    limited.post("/jobs", job.clone()).refused(403, "agent-update");
    fleet.cli(&["approval-rule", "set", "second", "--hosts", "*", "--min-hosts", "2"]).ok();
    assert_eq!(
        fleet
            .api
            .post("/jobs", json!({"target": "*", "module": job["module"], "params": job["params"]}))
            .ok()["state"],
        "awaiting_approval"
    );
    fleet.cli(&["release", "desire", "2"]).ok();
    eventually("the desired version's job waits too, though only one host is online", || {
        fleet.api.list("/jobs?state=awaiting_approval").len() == 2
    });
    assert!(!fleet.path("ran").exists());
    assert!(fleet.cli(&["release", "desire", "--clear"]).stderr.contains("wait for it, or cancel it"));
}

#[test]
fn the_installed_program_hands_over_whatever_its_options_and_its_folder() {
    let fleet = Fleet::of(0);
    let (gone, data) = (fleet.path("gone"), fleet.path("h1"));
    fs::create_dir(&gone).unwrap();
    let agent = |program: PathBuf| {
        let mut agent = std::process::Command::new(program);
        agent.env("DROVER_REBOOT_COMMAND", "false").arg("--data").arg(&data);
        agent
    };
    let flags = ["--name=h1", "--join", &fleet.join_token(NONE)];
    let _agent =
        Process::start(agent(binary("drover-agent")).args(flags).current_dir(&gone), &fleet.path("h1.log"));
    fleet.await_online("h1", true);
    fs::remove_dir(gone).unwrap();
    fleet.publish("agent", &next("drover-agent"), NEXT);
    assert_eq!(fleet.api.wait(&fleet.roll_out(NEXT, "h1", &[]))["state"], "succeeded");

    let state = fs::read_to_string(data.join("update.json")).unwrap();
    assert!(Fleet::finish(&mut agent(next("drover-agent")), "").stderr.contains("another agent is running"));
    assert_eq!(
        fs::read_to_string(data.join("update.json")).unwrap(),
        state,
        "a second start changes nothing"
    );

    // A build that takes an option which the installed one does not.
    let script = "#!/bin/sh\necho \"took $3\"\n";
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, script.as_bytes()));
    let mut state: Value = serde_json::from_str(&state).unwrap();
    state["current"]["digest"] = digest.clone().into();
    let build = data.join("builds").join(digest).join("drover-agent");
    fs::create_dir(build.parent().unwrap())
        .and(fs::write(&build, script))
        .and(fs::write(data.join("update.json"), state.to_string()))
        .unwrap();
    fs::set_permissions(build, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    assert_eq!(
        Fleet::finish(agent(binary("drover-agent")).arg("--new-option"), "").ok(),
        "took --new-option"
    );
}

#[test]
fn a_host_that_was_offline_catches_up_and_a_failure_stops_the_desired_version() {
    let mut fleet = Fleet::of(2);
    fleet.publish("agent", &next("drover-agent"), NEXT);
    fleet.publish_script("agent", "broken", "echo >> @/tried; exit 1");
    fleet.agents[1].kill_with_keeper();
    fleet.await_online("h2", false);
    fleet.cli(&["release", "desire", NEXT]).ok();
    let rollouts = |fleet: &Fleet| {
        column(fleet.api.get("/versions").ok()["agent_rollouts"].as_array().unwrap(), "state")
    };
    eventually("h1 is updated", || rollouts(&fleet) == "succeeded");
    assert!(
        fleet
            .cli(&["release", "rollout", "broken", "h1"])
            .stderr
            .contains("would be brought back to the desired version")
    );
    fleet.restart();
    fleet.agents[1].restart();
    eventually("h2 catches up", || rollouts(&fleet) == "succeeded succeeded");
    assert_eq!(fleet.versions(), [NEXT; 2]);

    fleet.cli(&["release", "desire", "broken"]).ok();
    eventually("it stops", || fleet.api.get("/versions").ok()["desired"]["problem"].is_string());
    sleep_s(2.5);
    assert_eq!((fleet.lines("tried").len(), rollouts(&fleet)), (1, "failed succeeded succeeded".into()));
    fleet.cli(&["release", "desire", "--clear"]).ok();
    assert_eq!(fleet.api.get("/versions").ok()["desired"], NONE);
}
