//! The demo, the tests and the benchmarks.

use std::os::unix::process::CommandExt;

use crate::shell::{command, run, target};
use crate::{Outcome, setup};

pub fn demo(arguments: &[String]) -> Outcome {
    setup::wasm_target()?;
    run(&mut command("cargo", &["build", "--locked"]))?;
    Err(command(target().join("debug/drover"), &["demo"]).args(arguments).exec().into())
}

pub fn test() -> Outcome {
    let postgres = setup::postgres()?;
    let browser = setup::browser()?;
    setup::node_packages()?;
    setup::program("shellcheck", "shellcheck")?;
    lint()?;
    run(&mut command("cargo", &["build", "--locked"]))?;
    run(command("cargo", &["test", "--locked"]).env("POSTGRES_BIN", postgres))?;
    run(command("npm", &["test"]).env("CHROMIUM", browser).env("DROVER_BIN", target().join("debug")))
}

fn lint() -> Outcome {
    const DENY: [&str; 3] = ["--", "-D", "warnings"];
    run(&mut command("cargo", &["fmt", "--all", "--check"]))?;
    run(&mut command("shellcheck", &[".ci/run"]))?;
    run(&mut command("npm", &["run", "lint"]))?;
    let dashboard = ["clippy", "--locked", "--package", "drover-frontend", "--target", setup::WASM];
    run(setup::wasm_cargo()?.args(dashboard).arg("--target-dir").arg(target().join("dashboard")).args(DENY))?;
    run(command("cargo", &["clippy", "--locked", "--all-targets"]).args(DENY))
}

pub fn bench(arguments: &[String]) -> Outcome {
    setup::wasm_target()?;
    run(&mut command("cargo", &["build", "--locked", "--release"]))?;
    run(command(target().join("release/drover-bench"), &[]).args(arguments))
}
