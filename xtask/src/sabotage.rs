//! Shows that the fault run's checker can fail: builds a copy of Drover with a safeguard taken out, and runs it.

use std::fs;

use crate::shell::{command, run, target};
use crate::{Outcome, setup};

struct Sabotage {
    name: &'static str,
    /// A file, a piece of it, and what takes its place.
    edits: &'static [(&'static str, &'static str, &'static str)],
    /// What the checker must then say.
    breach: &'static str,
}

const SABOTAGES: [Sabotage; 2] = [
    Sabotage {
        name: "deduplication",
        edits: &[
            ("server/src/engine/links.rs", "&& !held.contains(&execution.id())", "&& !held.is_empty()"),
            ("server/src/engine/links.rs", "if is_ping ||", "if true || is_ping ||"),
            ("agent/src/keeper/state.rs", "} else if self.knows(id) {", "} else if false {"),
        ],
        breach: "2: nothing runs twice",
    },
    Sabotage {
        name: "fencing",
        edits: &[
            ("crates/store/src/leader.rs", "WHERE epoch = ?", "WHERE epoch >= ?"),
            ("server/src/cluster/pulse.rs", "held.epoch != roll.epoch", "held.epoch > roll.epoch"),
            ("server/src/cluster/pulse.rs", "seat.take().is_some()", "seat.is_none()"),
        ],
        breach: "6: a slot fires once",
    },
];

pub fn check() -> Outcome {
    let (copy, servers) = (target().join("sabotage/source"), setup::servers()?);
    fs::create_dir_all(&copy)?;
    // An edited file is put back with a new time, so that it is compiled again.
    run(command(
        "sh",
        &["-c", r#"git ls-files -z | xargs -0 cp --parents --update --target-directory "$0""#],
    )
    .arg(&copy))?;
    for Sabotage { name, edits, breach } in SABOTAGES {
        for (file, ..) in SABOTAGES.iter().flat_map(|sabotage| sabotage.edits) {
            fs::copy(crate::shell::root().join(file), copy.join(file))?;
        }
        for (file, from, to) in edits {
            let text = fs::read_to_string(copy.join(file))?;
            if !text.contains(from) {
                return Err(format!("{file} no longer has `{from}`").into());
            }
            fs::write(copy.join(file), text.replace(from, to))?;
        }
        let cargo = |arguments: &[&str]| {
            let mut cargo = command("cargo", arguments);
            cargo.current_dir(&copy).env("CARGO_TARGET_DIR", target().join("sabotage")).envs(servers.clone());
            cargo
        };
        run(&mut cargo(&["build", "--locked"]))?;
        let tested =
            cargo(&["test", "--locked", "--test", "fleet", "promises_hold_under_random_faults"]).output()?;
        let said = String::from_utf8_lossy(&tested.stdout);
        match said.lines().find(|line| line.starts_with(breach)) {
            Some(line) => eprintln!("Without {name}, the checker says: {line}"),
            None => return Err(format!("without {name}, the checker did not say `{breach}`:\n{said}").into()),
        }
    }
    Ok(())
}
