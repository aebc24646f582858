//! Reading and checking a queue as people write it, and turning its steps into jobs.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::batch::Rollout;
use crate::graph::Graph;
use crate::jobs::{JobSpec, MAX_DURATION_S, SHELL};
use crate::names::{self, shorten};
use crate::queues::{ForEach, HostsOfStep, QueueSpec, StepSpec, StepTarget};
use crate::target::Target;
use crate::{Error, Result, params};

pub const MAX_STEPS: usize = 20_000;
const MAX_RETRIES: u32 = 100;

/// What is wrong with a queue, and at which step.
#[derive(Debug)]
pub struct Flaw {
    pub step: Option<usize>,
    pub error: Error,
}

impl From<Error> for Flaw {
    fn from(error: Error) -> Self {
        Self { step: None, error }
    }
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        flaw.error
    }
}

/// Reads YAML or JSON. An error names its line.
pub fn parse(text: &str) -> Result<QueueSpec> {
    let text = text.trim_start_matches('\u{feff}');
    // Not all JSON is YAML: surrogate pairs, for one.
    let spec: QueueSpec = if serde_json::from_str::<IgnoredAny>(text).is_ok() {
        serde_json::from_str(text).map_err(|error| Error::invalid(shorten(&error.to_string(), 600)))?
    } else {
        from_yaml(text).map_err(|error| with_lookalike(text, error))?
    };
    if spec.definition.is_none() {
        spec.check().map_err(|flaw| with_line(text, flaw))?;
    }
    Ok(spec)
}

/// What the parser says, and what its reader needs to hear.
const YAML_ADVICE: [(&str, &str); 5] = [
    ("sequence start", "write a list, such as [a, b]"),
    ("mapping start", "write keys and values, such as {type: string} or {target: web-1}"),
    ("invalid u32", "write a whole number; times are in seconds"),
    ("anchor or alias", "put a value that starts with * or & in quotes"),
    ("from_str_multiple", "a file holds one queue"),
];

/// Points out what looks like a space or a colon before a line's value, where YAML would not take it for one.
fn with_lookalike(text: &str, error: Error) -> Error {
    let stray = |line: &str| {
        let key = line.split_once(": ").map_or(line, |(key, _)| key);
        key.split('#').next()?.chars().find(|c| ['\u{a0}', '\u{3000}', '：', '，'].contains(c))
    };
    match text.lines().zip(1..).find_map(|(line, number)| Some((stray(line)?, number))) {
        Some((stray, number)) => Error::invalid(format!(
            "{error}; line {number} has {stray:?}, which YAML does not take for a space or punctuation"
        )),
        None => error,
    }
}

fn from_yaml(text: &str) -> Result<QueueSpec> {
    // YAML would drop the `!` of `run: ! test`, and take a key with no value for one that was left out.
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let problem = match event {
            Event::Scalar { tag: Some(_), .. } => "put a value that starts with ! in quotes",
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. }
                if ["", "~", "null"].contains(&&*value) =>
            {
                "a value is missing"
            }
            _ => continue,
        };
        return Err(Error::invalid(format!("line {}: {problem}", span.start.line())));
    }
    // Or a host named `no` would be a truth.
    serde_saphyr::from_str_with_options(text, serde_saphyr::options! { strict_booleans: true }).map_err(
        |error| {
            let message = shorten(&error.without_snippet().to_string(), 600);
            let advice = YAML_ADVICE.iter().find(|(said, _)| message.contains(said)).zip(error.location());
            Error::invalid(advice.map_or(message, |((_, advice), at)| {
                format!("line {}, column {}: {advice}", at.line(), at.column())
            }))
        },
    )
}

/// Adds the line to an error that the scheduler found in one of the steps of this text.
pub fn locate(text: &str, error: Error) -> Error {
    let id = error.message.strip_prefix("step `").and_then(|rest| Some(rest.split_once("`: ")?.0));
    let step = id.and_then(|id| parse(text).ok()?.steps().iter().position(|step| step.id == id));
    with_line(text, Flaw { step, error })
}

/// The line that an error of `parse` names.
pub fn line_in(error: &Error) -> Option<u32> {
    let numbers = error
        .message
        .split("line ")
        .skip(1)
        .map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
    if error.message.starts_with("line ") { numbers.flatten().next() } else { numbers.flatten().last() }
}

fn with_line(text: &str, Flaw { step, error }: Flaw) -> Error {
    let line = step
        .and_then(|step| line_of(text.trim_start_matches('\u{feff}'), step))
        .map(|line| format!("line {line}: "));
    Error { message: line.unwrap_or_default() + &error.message, ..error }
}

fn line_of(text: &str, step: usize) -> Option<u64> {
    #[derive(Deserialize)]
    struct Outline {
        steps: Vec<serde_saphyr::Spanned<IgnoredAny>>,
    }
    Some(serde_saphyr::from_str::<Outline>(text).ok()?.steps.get(step)?.referenced.line())
}

impl QueueSpec {
    pub fn targets(&self) -> BTreeSet<&String> {
        let of_steps = self.steps().iter().filter_map(|step| {
            if let Some(StepTarget::Hosts(target)) = &step.target { Some(target) } else { None }
        });
        of_steps.chain(self.for_each.iter().map(|each| &each.target)).collect()
    }

    pub fn steps(&self) -> &[StepSpec] {
        self.steps.as_deref().unwrap_or_default()
    }

    /// Checks all that needs neither the fleet nor the values of a run.
    pub fn check(&self) -> Result<Graph, Flaw> {
        if self.steps().is_empty() || self.definition.is_some() || self.version.is_some() {
            return Err(
                Error::invalid("a queue takes either `steps`, or the name of a saved `definition`").into()
            );
        }
        if self.steps().len() > MAX_STEPS {
            return Err(Error::too_large(format!("a queue has at most {MAX_STEPS} steps")).into());
        }
        names::text("the name", self.name.as_deref())?;
        names::text("the reason", self.reason.as_deref())?;
        names::within("max_parallel", self.max_parallel, 1..=MAX_STEPS as u32)?;
        if let Some(for_each) = &self.for_each {
            for_each
                .target
                .parse::<Target>()
                .and(for_each.rollout(1))
                .map_err(|error| Error::invalid(format!("in `for_each`: {error}")))?;
            names::within("batch_wait_s", for_each.batch_wait_s, 0..=MAX_DURATION_S)?;
        }
        let mut stand_ins = BTreeMap::new();
        for (name, param) in self.params.iter().flatten() {
            param.check(name)?;
            stand_ins.insert(name.clone(), String::new());
        }
        for (at, step) in self.steps().iter().enumerate() {
            step.check(self.for_each.is_some(), &stand_ins)
                .map_err(|error| Flaw { step: Some(at), error: step.blame(error) })?;
        }
        Graph::new(self.steps())
    }

    pub fn fill_values(&self, given: &BTreeMap<String, Value>) -> Result<BTreeMap<String, String>> {
        params::fill("the queue", &self.params, given)
    }
}

impl ForEach {
    pub fn rollout(&self, subjects: u32) -> Result<Rollout> {
        Rollout::new(self.batch.as_deref().or(Some("1")), self.max_failures.as_deref(), subjects)
    }
}

impl StepSpec {
    /// `None` for a step that only waits for a person.
    pub fn module(&self) -> Option<&str> {
        self.module.as_deref().or(self.run.as_ref().map(|_| SHELL))
    }

    pub fn blame(&self, error: Error) -> Error {
        Error { message: format!("step `{}`: {error}", shorten(&self.id, 80)), ..error }
    }

    /// The step as a job, with the queue's values among a command's parameters.
    pub fn job(&self, target: String, values: &BTreeMap<String, String>) -> Result<JobSpec> {
        let module = self.module().unwrap_or_default();
        let mut params = self.params.clone().unwrap_or_default();
        let values = values.clone().into_iter().filter(|_| module == SHELL);
        for (name, value) in values.chain(self.run.clone().map(|command| ("command".into(), command))) {
            if params.insert(name.clone(), value).is_some() {
                return Err(Error::invalid(format!(
                    "`{name}` is in its `params`, and the queue or `run` gives it too"
                )));
            }
        }
        let job = JobSpec {
            target,
            module: module.into(),
            params: Some(params),
            timeout_s: self.timeout_s,
            deliver_within_s: self.deliver_within_s,
            run_as: self.run_as.clone(),
            batch: self.batch.clone(),
            batch_wait_s: self.batch_wait_s,
            max_failures: self.max_failures.clone(),
            secrets: self.secrets.clone(),
            reason: None,
        };
        job.validate().map(|()| job)
    }

    fn check(&self, has_subject: bool, values: &BTreeMap<String, String>) -> Result<()> {
        names::step(&self.id)?;
        names::within("retries", self.retries, 0..=MAX_RETRIES)?;
        names::within("backoff_s", self.backoff_s, 0..=MAX_DURATION_S)?;
        let problem = match (self.module(), &self.target) {
            (None, None) if self.confirm == Some(true) && self.params.is_none() => return Ok(()),
            (None, _) => "it needs `run` or `module`, unless it only has `confirm: true`",
            (Some(module), _) if module != SHELL && self.run.is_some() => "it takes either `run` or `module`",
            (_, None) if !has_subject => "it needs a `target`",
            (_, Some(StepTarget::Step(HostsOfStep { states: Some(states), .. })))
                if states.is_empty() || !states.iter().all(|state| state.is_final()) =>
            {
                "`states` takes states in which a host can end, such as failed"
            }
            (_, target) => {
                if let Some(StepTarget::Hosts(text)) = target {
                    text.parse::<Target>()?;
                }
                Rollout::new(self.batch.as_deref(), self.max_failures.as_deref(), 1)?;
                return self.job(String::new(), values).map(drop);
            }
        };
        Err(Error::invalid(problem))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flaw_is_named_with_its_line() {
        let step = |fields: &str| {
            format!(
                "name: q\nsteps:\n  - {{id: a, target: h, run: x, needs: [b]}}\n  - {{id: b, {fields}}}\n"
            )
        };
        for (text, cause) in [
            (step("target: h, run: x, needs: [a]"), ["line 3", "a → b → a"]),
            (step("target: h, run: x, needs: [c]"), ["line 4", "no step `c`"]),
            (step("target: h, module: a/b"), ["line 4", "module's name"]),
            (step("target: h, run: x, neds: [a]"), ["line 4", "`neds`"]),
            (step("target: {stp: a}, run: x"), ["line 4", "`stp`"]),
            (step("target: {step: a}, run: x"), ["line 4", "does not need"]),
            (step("target: h, run: x, run: y"), ["line 4", "run"]),
            (step("target: h, run: x, when: failure"), ["line 4", "`needs`"]),
            (step("target: h, run: ! test"), ["line 4", "in quotes"]),
            (step("target: h, run: x, batch: "), ["line 4", "missing"]),
            (step("target: *, run: x"), ["line 4", "in quotes"]),
            (step("target: h, run: x, needs: a"), ["line 4", "a list"]),
            (step("target: h, run: x, timeout_s: 1h"), ["line 4", "in seconds"]),
            (step("run: x"), ["line 4", "`target`"]),
            ("steps:\n- id: a\n  target: h\n  run：echo\n- id: b\n".into(), ["line 4 has", "'：'"]),
            (step("target: h, run: x").replace("id: b", "id: A"), ["line 4", "same id"]),
            ("{\"steps\": [\n{\"id\": \"a\", \"rn\": \"x\"}]}".into(), ["line 2", "`rn`"]),
            ("{\"steps\": [\n{\"id\": \"a\", \"run\": \"x\"}]}".into(), ["line 2", "`target`"]),
            (step("confirm: true") + "params: {Command: {}}", ["Command", "would be run"]),
            (step("confirm: true") + "params: {v: {default: 1.10}}", ["`v`", "in quotes"]),
        ] {
            let error = parse(&text).unwrap_err().message;
            assert!(cause.iter().all(|words| error.contains(words)), "{error}");
        }
    }

    #[test]
    fn yaml_that_looks_like_a_number_or_a_truth_stays_as_written() {
        let spec =
            parse("\u{feff}steps:\r\n- {id: 1, target: no, run: true, batch: 1, params: {v: 1.10}}\r\n")
                .unwrap();
        let step = json!({"id": "1", "target": "no", "run": "true", "batch": "1", "params": {"v": "1.10"}});
        assert_eq!(json!(spec), json!({"steps": [step]}));
    }

    #[test]
    fn values_are_typed() {
        let text = "{steps: [{id: a, confirm: true}], params: {n: {type: integer, default: 3}, env: {choices: [prod, test]}}}";
        let fill = |values: Value| parse(text).unwrap().fill_values(&serde_json::from_value(values).unwrap());
        assert_eq!(json!(fill(json!({"env": "prod"})).unwrap()), json!({"env": "prod", "n": "3"}));
        assert_eq!(fill(json!({"env": "test", "n": "07"})).unwrap()["n"], "7");
        for (values, cause) in [
            (json!({}), "needs a value"),
            (json!({"env": "dev"}), "one of: prod, test"),
            (json!({"env": "prod", "n": "1; reboot"}), "whole number"),
            (json!({"env": "prod", "m": 1}), "no parameter `m`"),
        ] {
            assert!(fill(values).unwrap_err().message.contains(cause), "{cause}");
        }
    }
}
