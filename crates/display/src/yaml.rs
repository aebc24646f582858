//! A stored queue as a file to edit.

use drover_model::queues::QueueSpec;
use serde_json::{Map, Value, json};

/// These come first, in this order.
const LEADING: [&str; 6] = ["name", "id", "target", "run", "module", "needs"];

/// JSON is YAML too, so only what is surely a plain word goes without quotes.
fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || " ._-/=*$".contains(c))
        && !text.ends_with(' ')
        && !["true", "false", "null", "yes", "no", "on", "off", "y", "n", "nan", "inf", "infinity"]
            .contains(&&*text.to_lowercase());
    if is_plain { text.into() } else { json!(text).to_string() }
}

fn in_order(fields: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let mut fields: Vec<_> = fields.iter().collect();
    fields.sort_by_key(|(key, _)| LEADING.iter().position(|leading| leading == key).unwrap_or(LEADING.len()));
    fields
}

fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Array(items) => format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => format!("{{{}}}", entries(fields).join(", ")),
        other => other.to_string(),
    }
}

fn entries(fields: &Map<String, Value>) -> Vec<String> {
    in_order(fields).into_iter().map(|(key, value)| format!("{}: {}", scalar(key), flow(value))).collect()
}

pub fn of_queue(spec: &QueueSpec) -> String {
    let Value::Object(mut fields) = json!(spec) else { unreachable!("a queue is a struct") };
    let steps = fields.remove("steps");
    let steps = steps.iter().filter_map(Value::as_array).flatten().filter_map(Value::as_object);
    let steps: Vec<String> = steps.map(|step| format!("  - {}", entries(step).join("\n    "))).collect();
    let lines = entries(&fields).into_iter().chain((!steps.is_empty()).then(|| "steps:".into())).chain(steps);
    lines.map(|line| line + "\n").collect()
}

#[cfg(test)]
mod tests {
    use drover_model::queue_file::parse;

    use super::*;

    #[test]
    fn a_queue_reads_back_the_same_whatever_its_texts() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces = [
            "a", "no", "0", "1e3", " ", "\n", "#", ": ", "\"", "'", "*", "!", "-", "中", "😀", "\\", "{",
            ",", "$X", "null", "\t",
        ];
        for _ in 0..500 {
            let mut text =
                || (0..random.usize(1..5)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
            let step = json!({"id": "a", "target": "web-*", "run": text() + "x", "max_failures": "0", "params": {"p": text()}});
            let spec = json!({"name": text(), "params": {"n": {"default": text()}}, "steps": [step, {"id": "b", "confirm": true, "needs": ["a"]}]});
            let spec: QueueSpec = serde_json::from_value(spec).unwrap();
            assert_eq!(parse(&of_queue(&spec)).as_ref(), Ok(&spec), "{}", of_queue(&spec));
        }
    }
}
