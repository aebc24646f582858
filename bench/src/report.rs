//! Timing and printing.

use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// Times in milliseconds, from the shortest.
pub struct Timings(Vec<f64>);

impl Timings {
    /// Runs `work` this many times, after a tenth as many that warm it up.
    pub fn of<T>(runs: usize, mut work: impl FnMut() -> T) -> Self {
        (0..runs / 10).for_each(|_| drop(work()));
        (0..runs).map(|_| seconds(&mut work).0 * 1000.0).collect()
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent / 100).min(self.0.len() - 1)]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

impl FromIterator<f64> for Timings {
    fn from_iter<I: IntoIterator<Item = f64>>(times: I) -> Self {
        let mut times: Vec<f64> = times.into_iter().collect();
        times.sort_by(f64::total_cmp);
        Self(times)
    }
}

impl std::fmt::Display for Timings {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "median {:.2} ms, p99 {:.2} ms", self.median(), self.percentile(99))
    }
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let began = Instant::now();
    let outcome = work();
    (began.elapsed().as_secs_f64(), outcome)
}

/// How many things a second `threads` threads do together. `work` returns how many it did.
pub fn rate(threads: usize, for_seconds: u64, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let began = Instant::now();
    let repeat = |thread: usize| {
        let turns = std::iter::from_fn(|| (began.elapsed().as_secs() < for_seconds).then(|| work(thread)));
        turns.sum::<usize>()
    };
    let done: usize = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|thread| scope.spawn(move || repeat(thread))).collect();
        running.into_iter().map(|thread| thread.join().expect("the work succeeds")).sum()
    });
    done as f64 / began.elapsed().as_secs_f64()
}

/// The processor time that a process has used so far.
pub fn cpu_seconds(pid: u32) -> f64 {
    let clock = clock_getcpuclockid(Pid::from_raw(pid as i32)).and_then(|clock| clock.now());
    Duration::from(clock.expect("the process is alive")).as_secs_f64()
}

pub fn pss_mib(pid: u32) -> f64 {
    drover_e2e::proc_field(pid, "smaps_rollup", "Pss") as f64 / 1024.0
}

pub fn row(what: &str, figure: impl std::fmt::Display) {
    println!("  {what:52} {figure}");
}
