//! The host's own list of the modules that it will run. It is read anew for each execution.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use drover_model::jobs::SHELL;
use drover_schema::Instruct;
use drover_startup::files;

/// With one of these a scheduler could make an allowed module run other code.
const LOADER_PREFIXES: [&str; 14] = [
    "LD_", "PYTHON", "JAVA", "_JAVA", "JDK_", "DOTNET_", "BASH", "PERL", "GCONV", "CORECLR_", "COMPlus_",
    "OPENSSL_", "NODE_", "COR_",
];
const LOADER_NAMES: [&str; 13] = [
    "PATH",
    "ENV",
    "IFS",
    "HOME",
    "SHELLOPTS",
    "PS4",
    "CLASSPATH",
    "PSModulePath",
    "ComSpec",
    "PATHEXT",
    "SystemRoot",
    "windir",
    "USERPROFILE",
];

/// A line is a module's name, or `NAME@DIGEST` to allow one package of it alone.
pub fn check(file: &Path, instruct: &Instruct) -> anyhow::Result<()> {
    let Some(bytes) = files::read_if_present(file)? else { return Ok(()) };
    let text = String::from_utf8(bytes).with_context(|| format!("{} is not UTF-8 text", file.display()))?;
    let lines =
        text.trim_start_matches('\u{feff}').lines().map(|line| line.split('#').next().unwrap_or_default());
    let allowed: Vec<&str> = lines
        .flat_map(|line| line.split(|c: char| c.is_whitespace() || ",，".contains(c)))
        .filter(|word| !word.is_empty())
        .collect();
    let module = instruct.instruct.as_deref().unwrap_or_default();
    let pinned = instruct.module_package.as_ref().map(|package| format!("{module}@{}", package.digest));
    let is_allowed =
        allowed.iter().any(|word| word.eq_ignore_ascii_case(module) || pinned.as_deref() == Some(word));
    ensure!(
        is_allowed,
        "{} on this host does not allow `{}`",
        file.display(),
        pinned.as_deref().unwrap_or(module)
    );
    let folded = |name: &str| if cfg!(windows) { name.to_uppercase() } else { name.into() };
    let is_loader = |name: &&String| {
        LOADER_NAMES.map(folded).contains(&folded(name))
            || LOADER_PREFIXES.iter().any(|prefix| folded(name).starts_with(&folded(prefix)))
    };
    match instruct.variables.iter().chain(&instruct.secrets).flatten().map(|(name, _)| name).find(is_loader) {
        Some(name) if !allowed.contains(&SHELL) => {
            bail!("{} on this host allows no shell, so the variable {name} cannot be set", file.display())
        }
        _ => Ok(()),
    }
}
