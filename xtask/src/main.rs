//! The project's chores: `cargo xtask TASK`. Uses only the standard library, so that it starts at once.

mod dist;
mod release_check;
mod sabotage;
mod setup;
mod shell;
mod tasks;
mod thrift;

use std::process::ExitCode;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
usage: cargo xtask TASK [ARGUMENTS]

  demo     start a scheduler and five agents; arguments go to `drover demo`
           with --cluster: three schedulers, PostgreSQL and ZooKeeper
  test     lint and test everything
  bench    measure a release build; arguments name the benchmarks to run
  dist     make the tarballs, the .deb packages and the Windows agent, in target/dist
  schema   regenerate the Thrift types, openapi.json and schema.graphql
  release-check
           the checks that are too long for every change; arguments name some of them";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.split_first().map(|(task, rest)| (task.as_str(), rest)) {
        Some(("demo", rest)) => tasks::demo(rest),
        Some(("test", [])) => tasks::test(),
        Some(("release-check", rest)) => release_check::run_parts(rest),
        Some(("dist", [])) => dist::make(),
        Some(("bench", rest)) => tasks::bench(rest),
        Some(("schema", [])) => thrift::regenerate().and_then(|()| tasks::export_contracts()),
        _ => Err(USAGE.into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
