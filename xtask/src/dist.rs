//! The packages: tarballs, `.deb` files and the Windows agent.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::shell::{command, output, root, run, target};
use crate::{Outcome, setup};

pub const WINDOWS: &str = "x86_64-pc-windows-gnu";
const MAX_AGENT_BYTES: u64 = 8 << 20;

/// Static, so that the agent runs on any distribution.
pub fn linux() -> String {
    format!("{ARCH}-unknown-linux-musl")
}

pub fn folder() -> PathBuf {
    target().join("dist")
}

pub fn agent_cargo(task: &str, triple: &str) -> Outcome<Command> {
    setup::rust_target(triple)?;
    let (compiler, package) = if triple == WINDOWS {
        ("x86_64-w64-mingw32-gcc", "gcc-mingw-w64-x86-64")
    } else {
        ("musl-gcc", "musl-tools")
    };
    setup::program(compiler, package)?;
    let mut cargo = command("cargo", &[task, "--locked", "--package", "drover-agent", "--target", triple]);
    // Or aws-lc, which ZooKeeper's client brings, would need an assembler.
    cargo.env("AWS_LC_SYS_PREBUILT_NASM", "1");
    Ok(cargo)
}

/// With no `version`, it has the usual one.
pub fn build_agent(triple: &str, version: Option<&str>) -> Outcome<PathBuf> {
    run(agent_cargo("build", triple)?
        .arg("--profile=agent")
        .envs(version.map(|version| ("DROVER_VERSION", version))))?;
    Ok(target().join(triple).join("agent").join(if triple == WINDOWS {
        "drover-agent.exe"
    } else {
        "drover-agent"
    }))
}

/// Each is a source and its place in the package. Programs and maintainer scripts are executable.
fn lay_out(name: &str, files: &[(&Path, &str)]) -> Outcome<PathBuf> {
    let top = target().join("dist-stage").join(name);
    let _ = fs::remove_dir_all(&top);
    for (source, place) in files {
        let is_text =
            [".md", ".service", "LICENSE", "copyright"].iter().any(|ending| place.ends_with(ending));
        run(command("install", &["-D", "-m", if is_text { "644" } else { "755" }])
            .arg(source)
            .arg(top.join(place)))?;
    }
    Ok(top)
}

fn tarball(name: &str, files: &[(&Path, &str)]) -> Outcome {
    let top = lay_out(
        name,
        &[files, &[("LICENSE".as_ref(), "LICENSE"), ("README.md".as_ref(), "README.md")]].concat(),
    )?;
    let mut tar = command("tar", &["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "-czf"]);
    run(tar.arg(folder().join(format!("{name}.tar.gz"))).arg("-C").arg(top.join("..")).arg(name))
}

fn deb(package: &str, version: &str, fields: &str, files: &[(&Path, &str)]) -> Outcome {
    let [postinst, unit] =
        [format!("packaging/deb/{package}.postinst"), format!("packaging/{package}.service")];
    let [unit_place, copyright] =
        [format!("lib/systemd/system/{package}.service"), format!("usr/share/doc/{package}/copyright")];
    let usual: [(&Path, &str); 4] = [
        (postinst.as_ref(), "DEBIAN/postinst"),
        ("packaging/deb/prerm".as_ref(), "DEBIAN/prerm"),
        (unit.as_ref(), &unit_place),
        ("LICENSE".as_ref(), &copyright),
    ];
    let (top, architecture) =
        (lay_out(package, &[files, &usual].concat())?, if ARCH == "aarch64" { "arm64" } else { "amd64" });
    // To dpkg, a tilde marks a version that comes before the plain one.
    let version = version.replace('-', "~");
    let control = format!(
        "Package: {package}\nVersion: {version}\nArchitecture: {architecture}\nSection: admin\nPriority: optional\nMaintainer: The Drover project\n{fields}\n"
    );
    fs::write(top.join("DEBIAN/control"), control)?;
    run(command(setup::program("dpkg-deb", "dpkg")?, &["--root-owner-group", "-Zxz", "-z3", "--build"])
        .arg(top)
        .arg(folder()))
}

pub fn make() -> Outcome {
    setup::rust_target(setup::WASM)?;
    let (agent, windows) = (build_agent(&linux(), None)?, build_agent(WINDOWS, None)?);
    if agent.metadata()?.len() > MAX_AGENT_BYTES {
        return Err(format!("the Linux agent is over {MAX_AGENT_BYTES} bytes").into());
    }
    run(&mut command("cargo", &["build", "--locked", "--release", "--package", "drover"]))?;
    let drover = target().join("release/drover");
    let last_word = |program: &mut Command| {
        output(program).and_then(|line| Some(line.rsplit_once(' ')?.1.to_owned())).ok_or("no version")
    };
    let (version, glibc) = (
        last_word(&mut command(&drover, &["--version"]))?,
        last_word(&mut command("getconf", &["GNU_LIBC_VERSION"]))?,
    );
    let _ = fs::remove_dir_all(folder());
    fs::create_dir_all(folder())?;

    let units =
        ["drover.service", "drover-agent.service"].map(|unit| (root().join("packaging").join(unit), unit));
    let [server_unit, agent_unit] = units.each_ref().map(|(path, name)| (&**path, *name));
    let all = [
        (&*drover, "drover"),
        (&agent, "drover-agent"),
        (&windows, "drover-agent.exe"),
        server_unit,
        agent_unit,
    ];
    tarball(&format!("drover-{version}-linux-{ARCH}"), &all)?;
    tarball(&format!("drover-agent-{version}-linux-{ARCH}"), &[(&agent, "drover-agent"), agent_unit])?;
    deb(
        "drover",
        &version,
        &format!(
            "Depends: libc6 (>= {glibc}), libgcc-s1, passwd\nDescription: Drover's scheduler and command-line client"
        ),
        &[
            (&drover, "usr/bin/drover"),
            (&agent, "usr/lib/drover/drover-agent"),
            (&windows, "usr/lib/drover/drover-agent.exe"),
        ],
    )?;
    deb(
        "drover-agent",
        &version,
        "Description: Drover's agent, which runs a scheduler's work on this host",
        &[(&agent, "usr/bin/drover-agent")],
    )?;
    fs::copy(windows, folder().join(format!("drover-agent-{version}-windows-x86_64.exe")))?;
    run(command("sh", &["-c", "sha256sum drover* > SHA256SUMS && ls -l"]).current_dir(folder()))
}
