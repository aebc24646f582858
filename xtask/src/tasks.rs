//! The demo, the tests and the benchmarks.

use std::os::unix::process::CommandExt;
use std::path::Path;

use crate::shell::{command, root, run, target};
use crate::{Outcome, dist, setup};

/// What the tests update to.
pub const NEXT_VERSION: &str = "99.0.0-next";

pub fn demo(arguments: &[String]) -> Outcome {
    setup::rust_target(setup::WASM)?;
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
    build_twice()?;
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

/// The tests of updates need a second build of both programs, which goes to `target/debug/next`.
pub fn build_twice() -> Outcome {
    let (debug, cargo) = (target().join("debug"), || command("cargo", &["build", "--locked"]));
    run(cargo().env("DROVER_VERSION", NEXT_VERSION))?;
    std::fs::create_dir_all(debug.join("next"))?;
    for program in ["drover", "drover-agent"] {
        run(command("strip", &["-o"]).args([debug.join("next").join(program), debug.join(program)]))?;
    }
    run(cargo().env_remove("DROVER_VERSION"))
}

fn lint(python: &Path) -> Outcome {
    const DENY: [&str; 3] = ["--", "-D", "warnings"];
    run(&mut command("cargo", &["fmt", "--all", "--check"]))?;
    run(&mut command(
        "shellcheck",
        &[
            ".ci/run",
            "e2e/packages/on-debian.sh",
            "packaging/install.sh",
            "packaging/deb/prerm",
            "packaging/deb/drover.postinst",
            "packaging/deb/drover-agent.postinst",
        ],
    ))?;
    run(&mut command("npm", &["run", "lint"]))?;
    run(&mut command(python.join("ruff"), &["check", "--no-cache", "e2e", "bench"]))?;
    run(
        command(python.join("mypy"), &["--cache-dir=/dev/null", "."]).current_dir(root().join("bench/peers"))
    )?;
    run(command("sh", &["modules/lint.sh"]).envs(setup::module_tools(Some(python))?))?;
    let dashboard = ["clippy", "--locked", "--package", "drover-frontend", "--target", setup::WASM];
    setup::rust_target(setup::WASM)?;
    run(command("cargo", &dashboard).arg("--target-dir").arg(target().join("dashboard")).args(DENY))?;
    match dist::agent_cargo("clippy", dist::WINDOWS) {
        Ok(mut clippy) => run(clippy.args(DENY))?,
        Err(why) => eprintln!("WARNING: the code for Windows is not linted here: {why}"),
    }
    run(command("cargo", &["clippy", "--locked", "--all-targets", "--test", "release"]).args(DENY))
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
    setup::rust_target(setup::WASM)?;
    let runs =
        |name: &str| arguments.iter().all(|word| word == "postgres") || arguments.contains(&name.into());
    let mut bench = command(target().join("release/drover-bench"), &[]);
    if runs("dashboard") {
        setup::node_packages()?;
        bench.env("CHROMIUM", setup::browser()?);
    }
    if runs("rollouts") {
        let next = target().join("next-agent");
        std::fs::copy(dist::build_agent(&dist::linux(), Some(NEXT_VERSION))?, &next)?;
        bench.env("NEXT_AGENT", next);
    }
    if runs("memory") {
        bench.env("SHIPPED_AGENT", dist::build_agent(&dist::linux(), None)?);
    }
    if runs("files") {
        setup::program("scp", "openssh-client")?;
        setup::sshd()?;
    }
    run(&mut command("cargo", &["build", "--locked", "--release"]))?;
    run(bench.args(arguments).envs(setup::module_tools(None)?).envs(setup::servers()?))
}
