//! Times real schedulers and agents, with durability, TLS, access checks and audit on.
//! Arguments name the benchmarks to run; `postgres` runs them on that database instead of SQLite.

mod audit;
mod cluster;
mod commands;
mod crons;
mod dashboard;
mod files;
mod fleet;
mod floor;
mod history;
mod modules;
mod peers;
mod queues;
mod report;
mod rollouts;
mod soak;
mod swarm;
mod thrift;

use std::process::ExitCode;

use drover_e2e::{Fleet, Setup};

use self::floor::Floor;

pub struct Bench {
    pub floor: Floor,
    on_postgres: bool,
}

impl Bench {
    pub fn fleet(&self, hosts: usize) -> Fleet {
        Fleet::start(Setup { hosts, on_postgres: self.on_postgres, ..Setup::default() })
    }
}

type Benchmark = (&'static str, fn(&Bench));

/// It runs only if it is named.
const SOAK: &str = "soak";

const BENCHMARKS: [Benchmark; 16] = [
    ("latency", commands::latency),
    ("throughput", commands::throughput),
    ("memory", commands::memory),
    ("queues", queues::chains),
    ("crons", crons::ten_thousand),
    ("fleet", fleet::ten_thousand),
    ("history", history::million_executions),
    ("large-cluster", fleet::thirty_thousand),
    ("cluster", cluster::three_schedulers),
    ("modules", modules::warm_calls),
    ("files", files::one_gibibyte),
    ("rollouts", rollouts::agents),
    ("audit", audit::million_entries),
    ("dashboard", dashboard::in_a_browser),
    ("peers", peers::salt_and_ansible),
    (SOAK, soak::an_hour),
];

fn main() -> ExitCode {
    let mut wanted: Vec<String> = std::env::args().skip(1).collect();
    if let Some((_, arguments)) = wanted.split_first().filter(|(first, _)| *first == swarm::ARGUMENT) {
        return swarm::hold(arguments).map(|()| ExitCode::SUCCESS).expect("the hosts join");
    }
    let on_postgres = wanted.extract_if(.., |word| word == "postgres").count() > 0;
    let names = BENCHMARKS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("there is no benchmark `{unknown}`; there are {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let bench = Bench { floor: Floor::measure(), on_postgres };
    for (name, run) in BENCHMARKS {
        if (wanted.is_empty() && name != SOAK) || wanted.iter().any(|word| word == name) {
            println!("\n{name}");
            run(&bench);
        }
    }
    ExitCode::SUCCESS
}
