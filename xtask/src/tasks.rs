//! The demo, the tests and the benchmarks.

use std::os::unix::process::CommandExt;
use std::path::Path;

use crate::shell::{command, root, run, target};
use crate::{Outcome, sabotage, setup};

pub fn demo(arguments: &[String]) -> Outcome {
    setup::wasm_target()?;
    run(&mut command("cargo", &["build", "--locked"]))?;
    if arguments.contains(&"--cluster".into()) {
        if arguments.len() > 1 {
            return Err("`demo --cluster` takes no other argument".into());
        }
        return Err(command(target().join("debug/drover-cluster-demo"), &[])
            .envs(setup::servers()?)
            .exec()
            .into());
    }
    Err(command(target().join("debug/drover"), &["demo"]).args(arguments).exec().into())
}

pub fn test() -> Outcome {
    let servers = setup::servers()?;
    let browser = setup::browser()?;
    setup::node_packages()?;
    setup::program("shellcheck", "shellcheck")?;
    setup::program("unshare", "util-linux")?;
    setup::program("thrift", "thrift-compiler")?;
    let faketime = setup::faketime()?;
    let python = setup::python_packages()?;
    lint(&python)?;
    run(&mut command("cargo", &["build", "--locked"]))?;
    // Most tests wait on other processes, so more of them than cores can run at once.
    let tools = [("LIBFAKETIME", faketime), ("PYTHON", python.join("python"))];
    run(command("cargo", &["test", "--locked", "--", "--test-threads=6"])
        .envs(tools)
        .envs(servers)
        .envs(setup::module_tools(None)?))?;
    let binaries = target().join("debug");
    run(command(python.join("python"), &["e2e/fuzz/run.py"]).env("DROVER_BIN", &binaries))?;
    run(command("npm", &["test"]).env("CHROMIUM", browser).env("DROVER_BIN", &binaries))
}

fn lint(python: &Path) -> Outcome {
    const DENY: [&str; 3] = ["--", "-D", "warnings"];
    run(&mut command("cargo", &["fmt", "--all", "--check"]))?;
    run(&mut command("shellcheck", &[".ci/run"]))?;
    run(&mut command("npm", &["run", "lint"]))?;
    run(&mut command(python.join("ruff"), &["check", "--no-cache", "e2e"]))?;
    run(command("sh", &["modules/lint.sh"]).envs(setup::module_tools(Some(python))?))?;
    let dashboard = ["clippy", "--locked", "--package", "drover-frontend", "--target", setup::WASM];
    run(setup::wasm_cargo()?.args(dashboard).arg("--target-dir").arg(target().join("dashboard")).args(DENY))?;
    run(command("cargo", &["clippy", "--locked", "--all-targets"]).args(DENY))
}

pub fn export_contracts() -> Outcome {
    run(&mut command("cargo", &["build", "--locked"]))?;
    for (kind, file) in [("openapi", "schema/openapi.json"), ("graphql", "schema/schema.graphql")] {
        run(command(target().join("debug/drover"), &["schema", kind])
            .stdout(std::fs::File::create(root().join(file))?))?;
    }
    Ok(())
}

pub fn bench(arguments: &[String]) -> Outcome {
    setup::wasm_target()?;
    let runs =
        |name: &str| arguments.iter().all(|word| word == "postgres") || arguments.contains(&name.into());
    let mut bench = command(target().join("release/drover-bench"), &[]);
    if runs("dashboard") {
        setup::node_packages()?;
        bench.env("CHROMIUM", setup::browser()?);
    }
    if runs("files") {
        setup::program("scp", "openssh-client")?;
        setup::sshd()?;
    }
    run(&mut command("cargo", &["build", "--locked", "--release"]))?;
    run(bench.args(arguments).envs(setup::module_tools(None)?).envs(setup::servers()?))
}

/// What takes too long for every change.
pub fn release_check(parts: &[String]) -> Outcome {
    type Part = (&'static str, fn() -> Outcome);
    const PARTS: [Part; 2] = [("faults", long_fault_run), ("sabotage", sabotage::check)];
    if let Some(unknown) = parts.iter().find(|part| PARTS.iter().all(|(name, _)| name != part)) {
        return Err(format!(
            "there is no check `{unknown}`; there are {}",
            PARTS.map(|(name, _)| name).join(", ")
        )
        .into());
    }
    setup::wasm_target()?;
    PARTS
        .iter()
        .filter(|(name, _)| parts.is_empty() || parts.iter().any(|part| part == name))
        .try_for_each(|(_, check)| check())
}

fn long_fault_run() -> Outcome {
    run(&mut command("cargo", &["build", "--locked"]))?;
    let mut test = command(
        "cargo",
        &["test", "--locked", "--test", "fleet", "promises_hold_under_random_faults", "--", "--nocapture"],
    );
    run(test
        .env("FAULT_SECONDS", std::env::var("FAULT_SECONDS").unwrap_or("1800".into()))
        .envs(setup::servers()?))
}
