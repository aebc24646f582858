//! `put` and `get`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use drover_e2e::*;
use serde_json::{Value, json};

use crate::modules::call;
use crate::*;

on_both!(a_file_of_any_size_goes_to_a_host_and_back, an_old_file_goes_unless_something_needs_it);

fn noise(bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut content);
    content
}

#[track_caller]
fn put(fleet: &Fleet, more: &[&str]) -> Value {
    let remote = fleet.here("@/there/");
    let job = fleet.cli(&[&["put", "h1", "a é", &remote, "--json"], more].concat()).ok();
    serde_json::from_str::<Value>(&job).unwrap()["executions"]["items"][0]["result"].clone()
}

fn a_file_of_any_size_goes_to_a_host_and_back(on_postgres: bool) {
    let fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    let there = fleet.path("there/a é");
    fs::create_dir(fleet.path("there")).unwrap();
    for size in [0, 1, 256 << 10, (5 << 20) + 7] {
        fs::write(fleet.path("a é"), noise(size)).unwrap();
        fs::set_permissions(fleet.path("a é"), PermissionsExt::from_mode(0o750)).unwrap();
        assert_eq!(put(&fleet, &[]), json!({"changed": true, "sent_bytes": size}));
        assert!(fs::read(&there).unwrap() == noise(size));
        fleet.cli(&["get", "h1", there.to_str().unwrap(), "back"]).ok();
        assert!(fs::read(fleet.path("back/h1/a é")).unwrap() == noise(size));
    }
    assert_eq!(fs::metadata(&there).unwrap().mode() & 0o7777, 0o750);
    assert_eq!(put(&fleet, &[]), json!({"changed": false, "sent_bytes": 0}));
    assert_eq!(put(&fleet, &["--mode", "604"]), json!({"changed": true, "sent_bytes": 0}));
    assert_eq!(fs::metadata(&there).unwrap().mode() & 0o7777, 0o604);
    assert_eq!(fs::read_dir(fleet.path("there")).unwrap().count(), 1);
    let missing = fleet.cli(&["get", "h1", &fleet.here("@/none"), "back"]);
    assert!(
        missing.code == 1
            && (missing.stdout + &missing.stderr).contains("No such file")
            && !fleet.path("back/h1/none").exists()
    );
}

#[test]
fn a_transfer_sits_out_a_restart_of_the_scheduler_and_a_cancel_leaves_the_old_file() {
    let mut fleet = Fleet::of(1);
    fs::write(fleet.path("big"), noise(48 << 20)).unwrap();
    fs::create_dir(fleet.path("there")).unwrap();
    let (there, digest) = (fleet.path("there/f"), fleet.cli(&["upload", "big"]).ok());
    fs::write(&there, "old").unwrap();
    let begin = |fleet: &Fleet| {
        let job = fleet
            .api
            .post(
                "/jobs",
                json!({"target": "h1", "module": "put", "params": {"digest": digest.trim(), "path": there}}),
            )
            .ok();
        while fs::read_dir(fleet.path("there")).unwrap().count() == 1
            && fs::metadata(&there).unwrap().len() == 3
        {
            sleep_s(0.001);
        }
        id(&job).to_owned()
    };
    let cancelled = fleet.api.post(&format!("/jobs/{}/cancel?wait=60", begin(&fleet)), NONE).ok();
    // It may have been too quick to cancel; what it says must be true either way.
    assert_eq!(
        fs::read(&there).unwrap() == b"old",
        cancelled["executions"]["items"][0]["state"] == "cancelled",
        "{cancelled}"
    );
    assert_eq!(fs::read_dir(fleet.path("there")).unwrap().count(), 1);
    fs::write(&there, "old").unwrap();
    let job = begin(&fleet);
    fleet.restart();
    assert_eq!(fleet.api.wait(&job)["state"], "succeeded");
    assert!(fs::read(&there).unwrap() == noise(48 << 20));
}

#[test]
fn a_file_is_for_its_uploader_and_for_the_saved_queue_that_ships_it() {
    let fleet = Fleet::of(1);
    let digest = fleet.api.try_send("POST", "/files", "private").unwrap().ok()["digest"].clone();
    let (other, params) =
        (fleet.user("other", &operator("*")), json!({"digest": digest, "path": fleet.path("f")}));
    let queue = json!({"steps": [{"id": "ship", "target": "h1", "module": "put", "params": params}]});
    other
        .post("/jobs", json!({"target": "h1", "module": "put", "params": params}))
        .refused(404, "uploaded no file");
    other.post("/queues", queue.clone()).refused(404, "uploaded no file");
    fleet.api.send("PUT", "/queue-definitions/ship", queue).ok();
    assert_eq!(other.post("/queues?wait=60", json!({"definition": "ship"})).ok()["state"], "succeeded");
    assert_eq!(fleet.lines("f"), ["private"]);

    let fetched = call(&fleet.api, "h1", "get", json!({"path": fleet.path("f")}));
    let path = format!("/jobs/{}/files/h1", fetched["job_id"].as_str().unwrap());
    fleet.user("viewer", &[json!({"role": "viewer"})]).get(&path).refused(403, "may not run");
    assert_eq!(other.get(&path).text(), "private");
}

#[test]
fn a_transfer_can_do_only_what_its_user_can() {
    let fleet = Fleet::of(1);
    fs::write(fleet.path("mine"), "new").unwrap();
    fs::create_dir(fleet.path("closed")).unwrap();
    fs::write(fleet.path("closed/f"), "old").unwrap();
    fs::set_permissions(fleet.path("closed/f"), PermissionsExt::from_mode(0o600)).unwrap();
    let is_root = fleet.host("h1")["facts"]["user"] == "root";
    for words in
        [["put", "h1", "mine", &fleet.here("@/closed/f")], ["get", "h1", &fleet.here("@/closed/f"), "back"]]
    {
        let denied = fleet.cli(&[&words[..], &["--run-as", "nobody"]].concat());
        let said = denied.stdout + &denied.stderr;
        assert!(denied.code == 1 && said.contains(if is_root { "closed/f: " } else { "not root" }), "{said}");
    }
    assert!(fleet.lines("closed/f") == ["old"] && !fleet.path("back/h1").exists());
    let owned = fleet.cli(&["put", "h1", "mine", &fleet.here("@/theirs"), "--owner", "nobody"]);
    assert_eq!(
        (owned.code == 0, fs::metadata(fleet.path("theirs")).is_ok_and(|file| file.uid() == 65534)),
        (is_root, is_root)
    );
}

fn an_old_file_goes_unless_something_needs_it(on_postgres: bool) {
    let mut fleet = Fleet::start(Setup { hosts: 1, on_postgres, ..Setup::default() });
    let [spare, needed] = ["spare", "needed"]
        .map(|text| fleet.api.try_send("POST", "/files", text).unwrap().ok()["digest"].clone());
    let step = json!({"id": "a", "target": "h1", "module": "put", "params": {"digest": needed, "path": fleet.path("f")}});
    fleet.api.send("PUT", "/queue-definitions/ship", json!({"steps": [step]})).ok();
    modules::publish(&fleet, "m", "shell", "", &[("worker.sh", "true")]);
    let fetched = call(&fleet.api, "h1", "get", json!({"path": fleet.path("h1.log")}));
    fleet.set_clock("scheduler", 8 * 24 * 3600);
    fleet.restart();
    // A download that is under way breaks off.
    let path = format!("/jobs/{}/files/h1", fetched["job_id"].as_str().unwrap());
    eventually("the fetched file is gone", || {
        fleet.api.try_send("GET", &path, "").is_ok_and(|reply| reply.status == 404)
    });
    fleet.api.get(&format!("/files/{}", spare.as_str().unwrap())).refused(404, "no longer kept");
    fs::remove_file(fleet.path("scheduler.clock")).unwrap();
    fleet.restart();
    fleet.await_online("h1", true);
    assert_eq!(fleet.api.post("/queues?wait=60", json!({"definition": "ship"})).ok()["state"], "succeeded");
    assert_eq!(call(&fleet.api, "h1", "m", NONE)["state"], "succeeded");
}
