//! What the machine itself needs for the same work.

use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::report::{Timings, rate, row};

pub struct Floor {
    /// One bare spawn and three syncs.
    pub ms: f64,
    pub spawns_per_second: f64,
}

/// With no environment, as the agent runs it: cargo's variables would slow the loader down.
fn spawn() {
    let status = Command::new("/bin/sh").args(["-c", "true"]).env_clear().status();
    assert!(status.is_ok_and(|status| status.success()));
}

impl Floor {
    pub fn measure() -> Self {
        let file = tempfile::tempfile().expect("a temporary file");
        let sync =
            || file.write_all_at(&[1; 4096], 0).and_then(|()| file.sync_data()).expect("a working disk");
        let (spawned, synced) = (Timings::of(2000, spawn), Timings::of(2000, sync));
        let whole = Timings::of(2000, || (sync(), sync(), spawn(), sync()));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spawns_per_second = rate(2 * cores, 4, |_| (spawn(), 1).1);
        println!("floor, on {cores} cores");
        row("sh -c true", spawned);
        row("fdatasync", synced);
        row("one floor: a spawn and three syncs", &whole);
        row("bare spawn rate", format!("{spawns_per_second:.0}/s"));
        Self { ms: whole.median(), spawns_per_second }
    }

    pub fn beside(&self, timings: &Timings) -> String {
        format!("{timings} ({:.1} floors)", timings.median() / self.ms)
    }
}
