//! Reading a crontab as Vixie cron and cronie do.

use std::collections::BTreeMap;

use crate::names;
use crate::schedule::Schedule;

/// These speak to the cron daemon, not to the command.
const DAEMON_VARIABLES: [&str; 6] =
    ["CRON_TZ", "MAILTO", "MAILFROM", "RANDOM_DELAY", "CONTENT_TYPE", "CONTENT_TRANSFER_ENCODING"];

/// One line that runs something, with all that the lines above it have set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Line {
    pub rule: String,
    pub zone: Option<String>,
    pub user: Option<String>,
    pub splay_s: Option<u32>,
    /// A word of the command, to name a cron by.
    pub program: String,
    /// For the `shell` module. Variables are parameters, so that the audit log can leave secrets out.
    pub params: BTreeMap<String, String>,
}

/// Each line that is neither blank, a comment nor a variable, by number. `has_users`: as /etc/crontab.
pub fn parse(text: &str, has_users: bool) -> Vec<(u32, Result<Line, String>)> {
    let (mut variables, mut lines) = (BTreeMap::new(), Vec::new());
    for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
        if line.contains('\r') && !line.contains('\0') {
            lines.push((number, Err("it has a carriage return within it; end lines with LF or CRLF".into())));
            continue;
        }
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match variable(line) {
            Some((name, value)) => _ = variables.insert(name, value),
            None => lines.push((number, entry(line, has_users, &variables))),
        }
    }
    lines
}

fn variable(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()))?;
    let unquoted = ['"', '\''].iter().find_map(|quote| value.strip_circumfix(*quote, *quote));
    let is_name = names::parameter(name).is_ok() && !name.starts_with(|c: char| c.is_ascii_digit());
    is_name.then_some((name, unquoted.unwrap_or(value)))
}

fn entry(line: &str, has_users: bool, variables: &BTreeMap<&str, &str>) -> Result<Line, String> {
    if line.contains(['\0', char::REPLACEMENT_CHARACTER])
        || variables.values().any(|value| value.contains(char::REPLACEMENT_CHARACTER))
    {
        return Err("it, or a variable above it, is not UTF-8 text".into());
    }
    // A leading dash only keeps cronie from logging the run.
    let mut rest = line.strip_prefix('-').unwrap_or(line);
    let field_count = if rest.starts_with('@') { 1 } else { 5 };
    let mut word = || {
        let (word, after) = rest.split_once(char::is_whitespace)?;
        rest = after.trim_start();
        Some(word)
    };
    let expected =
        if has_users { "it needs a time, a user and a command" } else { "it needs a time and a command" };
    let rule = (0..field_count).map(|_| word()).collect::<Option<Vec<_>>>().ok_or(expected)?.join(" ");
    let user = has_users.then(|| word().ok_or(expected)).transpose()?;
    let zone = variables.get("CRON_TZ").copied().filter(|zone| !zone.is_empty());
    Schedule::new(&rule, zone).and(user.map_or(Ok(()), names::account)).map_err(|error| error.message)?;
    let in_seconds = |minutes: &&str| {
        let seconds = minutes.parse::<u32>().ok().and_then(|minutes| minutes.checked_mul(60));
        seconds.ok_or_else(|| format!("RANDOM_DELAY above it takes whole minutes, not {minutes:?}"))
    };
    let splay_s =
        variables.get("RANDOM_DELAY").filter(|text| !text.is_empty()).map(in_seconds).transpose()?;
    Ok(Line {
        rule,
        zone: zone.map(Into::into),
        user: user.map(Into::into),
        splay_s,
        program: program(rest),
        params: params(rest, variables),
    })
}

fn program(command: &str) -> String {
    let mut parts = command
        .split(['&', '|', ';', '(', '{'])
        .map(|part| part.split_whitespace().find(|word| !word.contains('=')));
    let word =
        parts.find_map(|word| word.filter(|word| !["cd", "test", "[", "command", "sleep"].contains(word)));
    let name = word.and_then(|word| word.rsplit('/').next()).unwrap_or_default();
    let plain: String =
        name.chars().filter(|c| c.is_ascii_alphanumeric() || "._-".contains(*c)).take(40).collect();
    Some(plain)
        .filter(|plain| plain.starts_with(|c: char| c.is_ascii_alphanumeric()))
        .unwrap_or("cron".into())
}

/// The command, and what follows its first `%`, in which each further `%` ends a line. `\%` is a plain one.
fn split_input(text: &str) -> (String, Option<String>) {
    let (mut parts, mut characters) = (vec![String::new()], text.chars());
    while let Some(character) = characters.next() {
        let part = parts.last_mut().expect("there is one from the start");
        match character {
            '%' => parts.push(String::new()),
            '\\' => match characters.next() {
                Some('%') => part.push('%'),
                escaped => part.extend(['\\'].into_iter().chain(escaped)),
            },
            _ => part.push(character),
        }
    }
    let command = parts.remove(0);
    let input = Some(parts.join("\n")).filter(|input| !input.is_empty());
    (command, input.map(|input| if input.ends_with('\n') { input } else { input + "\n" }))
}

fn params(text: &str, variables: &BTreeMap<&str, &str>) -> BTreeMap<String, String> {
    let (mut command, input) = split_input(text);
    let (mut params, mut script) = (BTreeMap::new(), String::new());
    // Numbered, since `http_proxy` and `HTTP_PROXY` would be one parameter.
    for ((name, value), number) in
        variables.iter().filter(|(name, _)| !DAEMON_VARIABLES.contains(name)).zip(1..)
    {
        let param = format!("env{number}_{name}");
        script += &format!("export {name}=\"$DROVER_PARAM_{}\"; ", param.to_uppercase());
        params.insert(param, (*value).to_owned());
    }
    if variables.contains_key("HOME") {
        script += "cd \"$HOME\" || exit; ";
    }
    let has_own_shell = variables.get("SHELL").is_some_and(|shell| *shell != "/bin/sh");
    if has_own_shell || input.is_some() {
        let shell = if has_own_shell { "\"$SHELL\"" } else { "/bin/sh" };
        command = format!("{shell} -c '{}'", command.replace('\'', r"'\''"));
    }
    if let Some(input) = input {
        script += "printf %s \"$DROVER_PARAM_STDIN\" | ";
        params.insert("stdin".into(), input);
    }
    params.insert("command".into(), script + &command);
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_crontab_saved_on_windows_is_read_line_by_line() {
        let text = "\u{feff}# daily\r\nMAILTO=\"\"\r\n\r\n17 *\t* * *\troot  date +\\%F  # now\r\nCRON_TZ = Asia/Tokyo\r\n@reboot www A=1 up\r\n61 * * * * root x\r\n@daily root\r\n";
        let lines = parse(text, true);
        let [(4, Ok(first)), (6, Ok(second)), (7, Err(minute)), (8, Err(short))] = &lines[..] else {
            panic!("{lines:?}")
        };
        assert_eq!(
            (&*first.rule, &first.zone, &*first.params["command"]),
            ("17 * * * *", &None, "date +%F  # now")
        );
        assert_eq!((second.zone.as_deref(), second.user.as_deref()), (Some("Asia/Tokyo"), Some("www")));
        assert_eq!(second.params["command"], "A=1 up");
        assert!(minute.contains("minute") && short.contains("a command"));
    }

    #[test]
    fn a_crontab_with_bare_carriage_returns_is_not_taken_for_one_comment() {
        assert!(
            matches!(&parse("# daily\r@daily true\r", false)[..], [(1, Err(why))] if why.contains("carriage return"))
        );
    }

    #[test]
    fn wide_spaces_part_fields_and_a_delay_that_cannot_be_read_is_named() {
        let lines = parse("0,30\u{a0}2\u{3000}* jan mon echo x\nRANDOM_DELAY=30 # 分钟\n@daily true", false);
        let [(1, Ok(first)), (3, Err(why))] = &lines[..] else { panic!("{lines:?}") };
        assert_eq!(first.rule, "0,30 2 * jan mon");
        assert!(why.contains("RANDOM_DELAY"), "{why}");
    }

    #[test]
    fn a_percent_sign_starts_the_input() {
        assert_eq!(
            split_input(r"mail joe%Hi,%%50\% off"),
            ("mail joe".into(), Some("Hi,\n\n50% off\n".into()))
        );
        assert_eq!(split_input(r"echo a\\%b"), (r"echo a\\".into(), Some("b\n".into())));
    }
}
