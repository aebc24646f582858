//! Writing to the terminal. What hosts and users wrote is shown as text, and cannot drive it.

use std::io::{IsTerminal, Write, stderr, stdout};

use drover_model::Timestamp;
pub use drover_model::duration::text as duration;
use drover_model::names::is_hiding;
use serde::Serialize;

/// Exits quietly when the reader has gone, as after `| head`, but never with a status of success.
pub fn bytes(bytes: &[u8]) {
    let mut out = stdout().lock();
    if let Err(error) = out.write_all(bytes).and_then(|()| out.flush()) {
        if error.kind() != std::io::ErrorKind::BrokenPipe {
            note(&format!("error: cannot write the output: {error}"));
        }
        std::process::exit(1);
    }
}

pub fn line(text: &str) {
    output(format!("{text}\n").as_bytes(), false);
}

pub fn json(value: &impl Serialize) {
    line(&serde_json::to_string_pretty(value).expect("the API's types have text keys"));
}

/// For the person rather than the pipe.
pub fn note(text: &str) {
    output(format!("{text}\n").as_bytes(), true);
}

/// Replaces the line of progress, if there is a terminal to show it on.
pub fn progress(text: &str) {
    if stderr().is_terminal() {
        let _ = write!(stderr(), "\r\x1b[K{text}");
    }
}

/// A file or a pipe gets the very bytes. A terminal gets colours, and no other control sequence.
pub fn output(data: &[u8], is_stderr: bool) {
    let is_terminal = if is_stderr { stderr().is_terminal() } else { stdout().is_terminal() };
    let tamed = is_terminal.then(|| tame(data));
    let data = tamed.as_deref().unwrap_or(data);
    if is_stderr { _ = stderr().write_all(data) } else { bytes(data) }
}

fn tame(data: &[u8]) -> Vec<u8> {
    let is_colour = |rest: &[u8]| {
        rest.strip_prefix(b"\x1b[")
            .and_then(|rest| rest.iter().find(|byte| !matches!(byte, b'0'..=b'9' | b';')))
            == Some(&b'm')
    };
    let mut tamed = Vec::with_capacity(data.len());
    for (at, byte) in data.iter().enumerate() {
        match (byte, data.get(at + 1)) {
            (b'\n' | b'\t' | b'\r', _) => tamed.push(*byte),
            (0x1b, _) if is_colour(&data[at..]) => tamed.push(*byte),
            (0..0x20, _) => tamed.extend([b'^', byte + 0x40]),
            // The control codes from U+0080 to U+009F, in UTF-8.
            (0xc2, Some(0x80..0xa0)) => tamed.push(b'?'),
            _ => tamed.push(*byte),
        }
    }
    tamed
}

/// On one line, with nothing hidden.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if is_hiding(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = std::iter::once(header.map(str::to_uppercase))
        .chain(rows.map(|row| row.map(|cell| plain(&cell))))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default().min(200)
    });
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A line for each field that has a value.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines = fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("{:22} {}", plain(name), plain(&value)));
    lines.collect::<Vec<_>>().join("\n")
}

/// Indented JSON with nothing hidden, since this is what an approver reads.
pub fn spelt_out(value: &impl Serialize) -> String {
    let mut value = serde_json::json!(value);
    value.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, field| !field.is_null()));
    format!("{value:#}").lines().map(plain).collect::<Vec<_>>().join("\n")
}

pub fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

pub fn pairs<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    joined(pairs.into_iter().map(|(key, value)| format!("{key}={value}")))
}

pub fn time(at: Timestamp) -> String {
    Timestamp(at.0 / 1000 * 1000).to_string()
}
