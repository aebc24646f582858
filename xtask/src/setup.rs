//! Gets what the tasks need and the machine lacks, and says what it installs.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Outcome;
use crate::shell::{command, find, output, root, run, tools};

pub const WASM: &str = "wasm32-unknown-unknown";

fn is_root() -> bool {
    output(&mut command("id", &["-u"])).is_some_and(|uid| uid == "0")
}

fn install_package(package: &str) -> Outcome {
    if find("apt-get").is_none() {
        return Err(format!("please install your system's equivalent of Debian's `{package}`").into());
    }
    eprintln!("Installing the system package {package}");
    let apt = || {
        let mut apt = if is_root() { command("env", &[]) } else { command("sudo", &["env"]) };
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        apt
    };
    run(apt().arg("update"))?;
    run(apt().args(["install", "-y", "--no-install-recommends", package]))
}

pub fn program(name: &str, package: &str) -> Outcome<PathBuf> {
    if find(name).is_none() {
        install_package(package)?;
    }
    find(name).ok_or_else(|| format!("`{name}` is still not on PATH after installing {package}").into())
}

fn has_target(target: &str) -> bool {
    output(&mut command("rustc", &["--print", "target-libdir", "--target", target]))
        .is_some_and(|dir| Path::new(&dir).exists())
}

pub fn rust_target(target: &str) -> Outcome {
    if has_target(target) {
        return Ok(());
    }
    eprintln!("Installing Rust's {target} target");
    run(&mut command("rustup", &["target", "add", target]))
}

/// For programs that Debian does not package. `what` names it for a person.
pub fn conda(prefix: &Path, what: &str, arguments: &[&str]) -> Outcome {
    if prefix.join("conda-meta").exists() {
        return Ok(());
    }
    eprintln!("Installing conda-forge's {what} into {}", prefix.display());
    run(command("micromamba", &["create", "-y", "-q", "-c", "conda-forge", "-p"]).arg(prefix).args(arguments))
}

/// Returns the folder that holds `initdb` and `postgres`.
fn postgres() -> Outcome<PathBuf> {
    let locate = || {
        let debian = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let newest =
            debian.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
        newest.or_else(|| Some(find("initdb")?.canonicalize().ok()?.parent()?.to_owned()))
    };
    if locate().is_none() {
        install_package("postgresql")?;
    }
    locate().ok_or_else(|| "PostgreSQL's `initdb` is not on PATH".into())
}

/// Returns its class path. The package starts no server.
fn zookeeper() -> Outcome<PathBuf> {
    const JAR: &str = "/usr/share/java/zookeeper.jar";
    let given = std::env::var_os("ZOOKEEPER_CLASSPATH");
    if given.is_none() && !Path::new(JAR).exists() {
        install_package("zookeeper")?;
    }
    program("java", "default-jre-headless")?;
    // TLS needs the second, which Debian's manifest leaves out.
    Ok(given.map_or(format!("{JAR}:/usr/share/java/netty-codec.jar").into(), PathBuf::from))
}

/// What tells the harness in `e2e/` where both servers are.
pub fn servers() -> Outcome<[(&'static str, PathBuf); 2]> {
    Ok([("POSTGRES_BIN", postgres()?), ("ZOOKEEPER_CLASSPATH", zookeeper()?)])
}

/// Returns the library with which tests give a process a wall clock of its own.
pub fn faketime() -> Outcome<PathBuf> {
    let locate = || {
        let per_architecture =
            fs::read_dir("/usr/lib").into_iter().flatten().flatten().map(|entry| entry.path());
        let folders = per_architecture.chain(["/usr/lib".into(), "/usr/lib64".into()]);
        folders.map(|folder| folder.join("faketime/libfaketimeMT.so.1")).find(|library| library.exists())
    };
    if locate().is_none() {
        install_package("libfaketime")?;
    }
    locate().ok_or_else(|| "libfaketime is not in /usr/lib".into())
}

/// Returns the folder that holds `dotnet`, which Debian does not package.
pub fn dotnet() -> Outcome<PathBuf> {
    // Under root a Processor runs as `nobody`, who may have no way into the clone.
    let prefix = if is_root() { PathBuf::from("/opt/drover-test-dotnet") } else { tools().join("dotnet") };
    let folder =
        find("dotnet").and_then(|path| Some(path.parent()?.to_owned())).unwrap_or(prefix.join("lib/dotnet"));
    if !folder.join("dotnet").exists() {
        conda(&prefix, ".NET SDK", &["dotnet-sdk=10"])
            .map_err(|error| format!("{error}; please install the .NET SDK, 8 or later"))?;
    }
    Ok(folder)
}

/// A `PATH` that has the runtime and the compiler of each language that modules are written in.
pub fn module_tools(first: Option<&Path>) -> Outcome<[(&'static str, OsString); 2]> {
    program("python3", "python3")?;
    program("javac", "default-jdk-headless")?;
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = first.map(Into::into).into_iter().chain(std::env::split_paths(&path)).chain([dotnet()?]);
    Ok([("PATH", std::env::join_paths(folders)?), ("DOTNET_CLI_TELEMETRY_OPTOUT", "1".into())])
}

/// Unpacks the server into `.tools/sshd`, since installing it would start it on a public port.
pub fn sshd() -> Outcome {
    let folder = tools().join("sshd");
    if Path::new("/usr/sbin/sshd").exists() || folder.join("usr/sbin/sshd").exists() {
        return Ok(());
    }
    eprintln!("Unpacking Debian's openssh-server into {}", folder.display());
    fs::create_dir_all(&folder)?;
    let unpack = "apt-get -qq download openssh-server libwrap0 && for package in *.deb; do dpkg -x \"$package\" .; done";
    run(command("sh", &["-c", unpack]).current_dir(folder))
}

pub fn browser() -> Outcome<PathBuf> {
    match std::env::var_os("CHROMIUM") {
        Some(path) => Ok(path.into()),
        None => ["chromium-browser", "google-chrome"]
            .into_iter()
            .find_map(find)
            .map_or_else(|| program("chromium", "chromium"), Ok),
    }
}

pub fn node_packages() -> Outcome {
    program("npm", "npm")?;
    once_per_version("package-lock.json", &root().join("node_modules"), || {
        eprintln!("Installing the Node packages of package.json into node_modules");
        run(&mut command("npm", &["ci", "--no-audit", "--no-fund"]))
    })
}

/// Returns the `bin` folder of a virtual environment that has them.
pub fn python_packages() -> Outcome<PathBuf> {
    const LIST: &str = "e2e/requirements.txt";
    let folder = tools().join("python");
    once_per_version(LIST, &folder, || {
        if output(&mut command("python3", &["-c", "import ensurepip"])).is_none() {
            install_package("python3-venv")?;
        }
        eprintln!("Installing the Python packages of {LIST} into {}", folder.display());
        run(command("python3", &["-m", "venv"]).arg(&folder))?;
        run(&mut command(
            folder.join("bin/pip"),
            &["install", "--quiet", "--disable-pip-version-check", "-r", LIST],
        ))
    })?;
    Ok(folder.join("bin"))
}

/// Runs `install` unless `folder` was filled from the present text of `list`.
fn once_per_version(list: &str, folder: &Path, install: impl FnOnce() -> Outcome) -> Outcome {
    let (wanted, stamp) = (fs::read(root().join(list))?, folder.join(".installed"));
    if fs::read(&stamp).ok().as_ref() != Some(&wanted) {
        install()?;
        fs::write(stamp, wanted)?;
    }
    Ok(())
}
