//! Publishing builds, and the update of agents that every platform must pass.

use std::path::Path;

use serde_json::{Value, json};

use crate::{Cli, Fleet, eventually};

/// The version of the second build that `cargo xtask` makes.
pub const NEXT: &str = "99.0.0-next";

impl Fleet {
    /// With the key in `release.key`, which is made if need be.
    pub fn try_publish(&self, component: &str, build: &Path, version: &str) -> Cli {
        if !self.path("release.key").exists() {
            self.cli(&["release", "keygen", "release.key"]).ok();
        }
        let build = build.to_str().expect("a plain path");
        self.cli(&[
            "release",
            "publish",
            build,
            "--component",
            component,
            "--version",
            version,
            "--key",
            "release.key",
        ])
    }

    #[track_caller]
    pub fn publish(&self, component: &str, build: &Path, version: &str) {
        self.try_publish(component, build, version).ok();
    }

    /// A build that is a shell script.
    pub fn publish_script(&self, component: &str, version: &str, script: &str) {
        let path = self.path(&format!("build-{version}"));
        std::fs::write(&path, format!("#!/bin/sh\n{}\n", self.here(script))).expect("a working disk");
        self.publish(component, &path, version);
    }

    /// Starts one, and returns its job's id.
    pub fn roll_out(&self, version: &str, target: &str, flags: &[&str]) -> String {
        self.cli(&[&["release", "rollout", version, target, "--async"], flags].concat()).ok()
    }

    /// Of each host, by name.
    pub fn versions(&self) -> Vec<Value> {
        self.api.list("/hosts").iter().map(|host| host["version"].clone()).collect()
    }

    /// For three hosts. `waiting` prints `a`, waits until the file `go` exists, and prints `b`.
    /// `broken` exits at once with 3.
    pub fn check_update_and_rollback(&self, next: &Path, broken: &Path, waiting: &str) {
        assert!(self.versions().iter().all(|version| version != NEXT));
        self.publish("agent", next, NEXT);
        let long = self.api.start("*", waiting, Value::Null);
        self.await_states(&long, "running running running");
        let update = self.api.wait(&self.roll_out(NEXT, "*", &[]));
        assert_eq!(
            (&update["counts"], &update["batch"]),
            (&json!({"succeeded": 3}), &json!("1,10%,50%")),
            "{update}"
        );
        assert_eq!(self.versions(), [NEXT; 3]);
        assert_eq!(self.api.states(&long), "running running running");
        std::fs::write(self.path("go"), "").expect("a working disk");
        for execution in self.api.wait(&long)["executions"]["items"].as_array().expect("a list") {
            let words: Vec<_> = execution["stdout"].as_str().expect("text").split_whitespace().collect();
            assert_eq!((&execution["exit_code"], words), (&json!(0), vec!["a", "b"]), "{execution}");
        }
        let is_new = |host: &Value| host["online"] == true && host["facts"]["keeper_version"] == NEXT;
        eventually("each keeper has given way to a new one", || self.api.list("/hosts").iter().all(is_new));

        self.publish("agent", broken, "broken");
        let id = self.roll_out("broken", "*", &[]);
        let failure = self.api.wait(&id)["executions"]["items"][0]["error"].to_string();
        assert_eq!(self.api.states(&id), "failed skipped skipped");
        assert!(
            failure.contains(&format!("rolled back, and {NEXT} runs: it stopped by itself"))
                && failure.contains('3'),
            "{failure}"
        );
        assert_eq!(self.versions(), [NEXT; 3]);
        assert_eq!(
            self.api.wait(&self.api.start("*", "exit 0", Value::Null))["counts"],
            json!({"succeeded": 3})
        );
    }
}
