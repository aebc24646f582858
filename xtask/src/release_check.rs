//! The checks that take too long for every change.

use std::fs;
use std::process::Command;

use crate::shell::{command, root, run, target, tools};
use crate::tasks::NEXT_VERSION;
use crate::{Outcome, dist, sabotage, setup};

pub fn run_parts(parts: &[String]) -> Outcome {
    type Part = (&'static str, fn() -> Outcome);
    const PARTS: [Part; 6] = [
        ("parsers", long_fuzz_run),
        ("windows", windows),
        ("packages", packages),
        ("install", install),
        ("faults", long_fault_run),
        ("sabotage", sabotage::check),
    ];
    if let Some(unknown) = parts.iter().find(|part| PARTS.iter().all(|(name, _)| name != part)) {
        return Err(format!(
            "there is no check `{unknown}`; there are {}",
            PARTS.map(|(name, _)| name).join(", ")
        )
        .into());
    }
    setup::rust_target(setup::WASM)?;
    PARTS
        .iter()
        .filter(|(name, _)| parts.is_empty() || parts.iter().any(|part| part == name))
        .try_for_each(|(_, check)| check())
}

fn long_fuzz_run() -> Outcome {
    run(command("cargo", &["test", "--locked", "--test", "fleet", "parsers::"]).env("FUZZ_ROUNDS", "300000"))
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

/// The tests of these files in `e2e/tests/release`.
fn tests(files: &[&str]) -> Outcome<Command> {
    run(&mut command("cargo", &["build", "--locked"]))?;
    let mut test = command("cargo", &["test", "--locked", "--test", "release", "--", "--test-threads=2"]);
    test.args(files.iter().map(|file| format!("{file}::")));
    test.env("RELEASE_CHECK", target().join("release-check"));
    Ok(test)
}

/// Puts two builds of the agent, of different versions, where the tests look for them.
fn two_agents(triple: &str, ending: &str) -> Outcome {
    run(dist::agent_cargo("clippy", triple)?.args(["--", "-D", "warnings"]))?;
    fs::create_dir_all(target().join("release-check"))?;
    for (name, version) in [("next", Some(NEXT_VERSION)), ("drover-agent", None)] {
        fs::copy(
            dist::build_agent(triple, version)?,
            target().join(format!("release-check/{name}{ending}")),
        )?;
    }
    Ok(())
}

fn windows() -> Outcome {
    two_agents(dist::WINDOWS, ".exe")?;
    setup::program("wine", "wine")?;
    setup::program("localedef", "locales")?;
    let (pwsh, python) = (tools().join("pwsh"), tools().join("python-for-windows"));
    setup::conda(&pwsh, "PowerShell", &["powershell"])?;
    setup::conda(&python, "Python for Windows", &["--platform", "win-64", "python=3.11"])?;
    for name in ["bcryptprimitives.dll", "broken.exe"] {
        let (stem, is_library) = (name.split('.').next().unwrap_or_default(), name.ends_with(".dll"));
        let mut gcc =
            command("x86_64-w64-mingw32-gcc", &["-Wall", "-Werror", &format!("e2e/wine/{stem}.c"), "-o"]);
        run(gcc.arg(target().join("release-check").join(name)).args(is_library.then_some("-shared")))?;
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(std::env::split_paths(&path).chain([pwsh.join("bin")]))?;
    run(tests(&["windows", "powershell"])?
        .env("PATH", path)
        .env("DOTNET_ROOT", pwsh.join("lib/dotnet"))
        .env("WINDOWS_PYTHON", python))
}

/// It needs root, for the container.
fn packages() -> Outcome {
    two_agents(&dist::linux(), "")?;
    dist::make()?;
    let compose = tools().join("compose");
    setup::conda(&compose, "Docker Compose", &["docker-compose"])?;
    run(command(compose.join("bin/docker-compose"), &["config", "--quiet"]).env("POSTGRES_PASSWORD", "any"))?;
    setup::program("systemd-nspawn", "systemd-container")?;
    let debian = tools().join("debian");
    if !debian.join("usr/bin/systemctl").exists() {
        let mut debootstrap = command(
            setup::program("debootstrap", "debootstrap")?,
            &["--variant=minbase", "--include=systemd,systemd-sysv,curl,procps", "bookworm"],
        );
        run(debootstrap.arg(&debian))?;
    }
    run(tests(&["packages"])?.env("DIST", dist::folder()).env("DEBIAN_ROOT", debian))
}

/// From the last commit, as a user would.
fn install() -> Outcome {
    let source = format!("file://{}", root().display());
    let mut cargo = command(
        "cargo",
        &["install", "--locked", "--force", "--git", &source, "drover", "drover-agent", "--target-dir"],
    );
    run(cargo.arg(target()).arg("--root").arg(target().join("release-check/installed")))?;
    run(&mut tests(&["installed"])?)
}
