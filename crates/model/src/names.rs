//! What a name may look like. Names go into targets, URLs and terminals, so they are kept plain.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 253;
const MAX_TEXT_BYTES: usize = 4096;

fn check(what: &str, name: &str, is_letter: fn(char) -> bool, punctuation: &str) -> Result<()> {
    let is_plain = name.chars().all(|c| is_letter(c) || punctuation.contains(c));
    if is_plain && name.starts_with(|c| is_letter(c) || c == '_') && name.len() <= MAX_NAME_BYTES {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{:?} cannot be {what}: use up to {MAX_NAME_BYTES} letters, digits and `{punctuation}`, starting with a letter or digit",
        shorten(name, 80)
    )))
}

fn is_ascii(c: char) -> bool {
    c.is_ascii_alphanumeric()
}

pub fn host(name: &str) -> Result<()> {
    check("a host's name", name, is_ascii, "._-")?;
    if name.parse::<IpAddr>().is_ok() || ["and", "or", "not"].contains(&name.to_ascii_lowercase().as_str()) {
        return Err(Error::invalid(format!(
            "`{name}` cannot be a host's name, since it means something else in a target"
        )));
    }
    Ok(())
}

pub fn label(key: &str, value: &str) -> Result<()> {
    check("a label's key", key, char::is_alphanumeric, "._-/")?;
    if key.to_ascii_lowercase().starts_with("fact.") {
        return Err(Error::invalid(
            "a label's key cannot start with `fact.`, which names a fact in a target",
        ));
    }
    check("a label's value", value, char::is_alphanumeric, "._-/:@+")
}

/// A script whose lines end in CR alone would be one line, and do nothing if that is a comment.
pub fn line_ends(what: &str, script: &str) -> Result<()> {
    if script.trim_end().contains('\r') && !script.trim_end().contains('\n') {
        return Err(Error::invalid(format!("{what} ends its lines with CR alone; save it with LF or CRLF")));
    }
    Ok(())
}

/// Whether it could hide or reorder the text around it.
pub fn is_hiding(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Users, roles and rules. ASCII only, so that no name can pass for another in the audit log.
pub fn identifier(what: &str, name: &str) -> Result<()> {
    check(what, name, is_ascii, "._-@+")
}

/// Groups come from identity providers, which allow almost anything.
pub fn group(name: &str) -> Result<()> {
    if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(Error::invalid(format!("{:?} cannot be a group's name", shorten(name, 80))));
    }
    Ok(())
}

/// A user on a host.
pub fn account(name: &str) -> Result<()> {
    check("a user to run as", name, char::is_alphanumeric, "._-@\\$")
}

/// It becomes part of a variable's name.
pub fn parameter(name: &str) -> Result<()> {
    check("a parameter's name", name, is_ascii, "_")
}

/// In lower case, so that grants and rules need not think of spelling.
pub fn module(name: &str) -> Result<()> {
    check("a module's name", name, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "._-")
        .map_err(|error| Error::invalid(format!("{error}, in lower case")))
}

/// One that a user sets for commands.
pub fn variable(name: &str) -> Result<()> {
    check("a variable's name", name, is_ascii, "_")?;
    if name.starts_with(|c: char| c.is_ascii_digit()) || name.to_uppercase().starts_with("DROVER_") {
        return Err(Error::invalid(format!(
            "a variable's name cannot start with a digit or with DROVER_, as `{name}` does"
        )));
    }
    Ok(())
}

pub fn step(id: &str) -> Result<()> {
    check("a step's id", id, is_ascii, "._-")
}

pub fn within(field: &str, number: Option<u32>, range: RangeInclusive<u32>) -> Result<()> {
    match number {
        Some(number) if !range.contains(&number) => {
            Err(Error::invalid(format!("`{field}` must be from {} to {}", range.start(), range.end())))
        }
        _ => Ok(()),
    }
}

/// A reason or a description.
pub fn text(what: &str, text: Option<&str>) -> Result<()> {
    match text {
        Some(text) if text.len() > MAX_TEXT_BYTES => {
            Err(Error::invalid(format!("{what} is longer than {MAX_TEXT_BYTES} bytes")))
        }
        Some(text) if text.contains('\0') => Err(Error::invalid(format!("{what} holds a NUL character"))),
        _ => Ok(()),
    }
}

/// At most `max_chars` characters, and an ellipsis if there were more.
pub fn shorten(text: &str, max_chars: usize) -> String {
    text.char_indices()
        .nth(max_chars)
        .map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// "1 host", "2 hosts".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or_default();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn some_of<T: AsRef<str>>(names: impl IntoIterator<Item = T>, shown: usize) -> String {
    let mut names = names.into_iter();
    let first: Vec<String> = names.by_ref().take(shown).map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
