//! Options from flags, `DROVER_*` variables and a TOML file, in that order of precedence.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Args, Command, Parser};
use toml::{Table, Value};
use tracing::level_filters::LevelFilter;

/// The options that every long-running program has.
#[derive(Args, Clone)]
pub struct Common {
    /// A TOML file whose keys are these flags; a flag or variable overrides it
    #[arg(long, env = "DROVER_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// error, warn, info, debug or trace
    #[arg(long, env = "DROVER_LOG", value_name = "LEVEL", default_value = "info")]
    pub log: LevelFilter,
}

/// Parses the process's arguments. On bad usage it prints why and exits with status 2. Before that, `otherwise`
/// gets the value of `--data`, if there is one: a newer build in that folder may know the options.
pub fn parse<P: Parser>(otherwise: impl FnOnce(Option<PathBuf>) -> Option<ExitCode>) -> Result<P, ExitCode> {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    parse_from(arguments.clone()).map_err(|error| {
        let is_help = error.downcast_ref::<clap::Error>().is_some_and(|usage| !usage.use_stderr());
        (!is_help).then(|| otherwise(data_folder(&arguments))).flatten().unwrap_or_else(|| match error
            .downcast::<clap::Error>(
        ) {
            Ok(usage) => usage.exit(),
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::from(2)
            }
        })
    })
}

/// Whatever else the arguments and the file hold.
fn data_folder(arguments: &[OsString]) -> Option<PathBuf> {
    let given = |flag: &str, variable: &str| {
        let joined = arguments
            .iter()
            .find_map(|word| Some(word.to_str()?.strip_prefix(flag)?.strip_prefix('=')?.into()));
        joined
            .or_else(|| arguments.iter().skip_while(|word| *word != flag).nth(1).cloned())
            .or(std::env::var_os(variable))
            .map(PathBuf::from)
    };
    given("--data", "DROVER_DATA").or_else(|| {
        let table: Table = std::fs::read_to_string(given("--config", "DROVER_CONFIG")?).ok()?.parse().ok()?;
        table.iter().find(|(key, _)| key.eq_ignore_ascii_case("data"))?.1.as_str().map(Into::into)
    })
}

fn parse_from<P: Parser>(arguments: Vec<OsString>) -> anyhow::Result<P> {
    let mut matches = P::command().try_get_matches_from(&arguments)?;
    let subcommand = matches.subcommand();
    let innermost = subcommand.map_or(&matches, |(_, matches)| matches);
    if let Ok(Some(path)) = innermost.try_get_one::<PathBuf>("config") {
        let command = P::command();
        let inner = subcommand.and_then(|(name, _)| command.find_subcommand(name)).unwrap_or(&command);
        let inner = with_defaults(inner.clone(), path).with_context(|| format!("in {}", path.display()))?;
        let command = match subcommand {
            Some((name, _)) => command.mut_subcommand(name, |_| inner),
            None => inner,
        };
        let with_file = command.try_get_matches_from(&arguments);
        matches =
            with_file.map_err(|error| anyhow::anyhow!("in {}: {}", path.display(), first_line(&error)))?;
    }
    Ok(P::from_arg_matches(&matches)?)
}

fn first_line(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
}

fn with_defaults(mut command: Command, path: &Path) -> anyhow::Result<Command> {
    let table: Table = std::fs::read_to_string(path)?.parse()?;
    let mut seen = Vec::new();
    for (key, value) in table {
        let flag = key.to_lowercase().replace('_', "-");
        let Some(argument) = command.get_arguments().find(|argument| argument.get_long() == Some(&flag))
        else {
            let known: Vec<&str> =
                command.get_arguments().filter_map(|argument| argument.get_long()).collect();
            bail!("`{key}` is not an option; the options are {}", known.join(", "));
        };
        let id = argument.get_id().clone();
        if seen.contains(&id) {
            bail!("`{flag}` is given twice");
        }
        let values = match value {
            Value::Array(items) => {
                items.into_iter().map(|item| scalar(&key, item)).collect::<Result<_, _>>()?
            }
            single => vec![scalar(&key, single)?],
        };
        if values.len() > 1 && !matches!(argument.get_action(), clap::ArgAction::Append) {
            bail!("`{key}` takes one value, not a list");
        }
        command = command.mut_arg(&id, |argument| argument.default_values(values));
        seen.push(id);
    }
    Ok(command)
}

fn scalar(key: &str, value: Value) -> anyhow::Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(_) | Value::Boolean(_) => Ok(value.to_string()),
        other => bail!("`{key}` must be text, a whole number, true or false, not a {}", other.type_str()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Parser)]
    struct Options {
        #[command(flatten)]
        common: Common,
        #[arg(long)]
        thrift_listen: Option<String>,
        #[arg(long, default_value = "1")]
        slots: u32,
    }

    fn parse_with(file: &str, flags: &[&str]) -> anyhow::Result<Options> {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, file).unwrap();
        parse_from(
            [&["x", "--config", path.to_str().unwrap()], flags]
                .concat()
                .into_iter()
                .map(Into::into)
                .collect(),
        )
    }

    #[test]
    fn a_flag_overrides_the_file_however_it_was_saved() {
        let options =
            parse_with("\u{feff}Thrift_Listen = \"a:1\"\r\nslots = 4\r\n", &["--slots", "9"]).unwrap();
        assert_eq!((options.thrift_listen.as_deref(), options.slots), (Some("a:1"), 9));
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        let cases = [
            ("slotz = 4", "`slotz` is not an option"),
            ("slots = \"many\"", "invalid value 'many'"),
            ("slots = [1, 2]", "one value"),
            ("slots = 1\nSLOTS = 2", "twice"),
        ];
        for (file, cause) in cases {
            let error = format!("{:#}", parse_with(file, &[]).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
