//! A job as a form, for running it now or from a cron. A module's fields come from its manifest.

use drover_model::Page;
use drover_model::jobs::{BUILT_IN, DEFAULT_TIMEOUT_S, GET, Job, JobSpec, PUT, SHELL, UPDATE};
use drover_model::modules::{ListModules, Module};
use drover_model::params::{ParamSpec, ParamType};
use serde_json::Value;
use std::collections::BTreeMap;

use crate::pages::prelude::*;

#[derive(Clone, Copy)]
pub struct JobForm {
    pub values: Values,
    modules: Remote<Page<Module>>,
    /// What the form was filled from, for the parameters that it has no field for.
    origin: StoredValue<JobSpec>,
}

pub fn spec_of(job: &Job) -> JobSpec {
    let Job {
        target,
        module,
        params,
        timeout_s,
        deliver_within_s,
        run_as,
        batch,
        batch_wait_s,
        max_failures,
        secrets,
        reason,
        ..
    } = job.clone();
    let timeout_s = Some(timeout_s).filter(|seconds| *seconds != DEFAULT_TIMEOUT_S);
    JobSpec {
        target: target.unwrap_or_default(),
        module,
        params,
        timeout_s,
        deliver_within_s,
        run_as,
        batch,
        batch_wait_s,
        max_failures,
        secrets,
        reason,
    }
}

/// All that a job does, for whoever must judge it.
pub fn described(job: &JobSpec) -> View {
    let duration = |seconds: Option<u32>| seconds.map(|seconds| time::duration(seconds).view());
    let mut lines = vec![
        ("Target", (!job.target.is_empty()).then(|| code(shorten(&job.target, 300)))),
        ("Module", (job.module != SHELL).then(|| code(&job.module))),
    ];
    lines.extend(job.params.iter().flatten().map(|(name, value)| {
        (
            match &**name {
                "command" => "Command",
                "script" => "Script",
                other => other,
            },
            some(listing(value)),
        )
    }));
    lines.extend([
        ("Run as", job.run_as.as_ref().map(code)),
        ("Secrets", job.secrets.as_ref().map(|secrets| tags(pair_texts(secrets)))),
        ("Batches", job.batch.as_ref().map(code)),
        ("Between batches", duration(job.batch_wait_s)),
        ("Failures allowed", job.max_failures.as_ref().map(Part::view)),
        ("Timeout", duration(job.timeout_s)),
        ("Deliver within", duration(job.deliver_within_s)),
        ("Reason", job.reason.as_ref().map(Part::view)),
    ]);
    facts(lines)
}

/// For a parameter of a module or a saved queue.
pub fn param_field(key: &str, name: &str, spec: &ParamSpec) -> Field {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let (default, kind) = (spec.default.as_ref().map(text), spec.r#type.unwrap_or_default());
    let none = default.as_ref().map_or("choose…".into(), |default| format!("{default} (default)"));
    let field = match &spec.choices {
        Some(choices) => Field::choice(key, name, Some(&none), choices.iter().map(text)),
        None if kind == ParamType::Boolean => Field::choice(key, name, Some(&none), [true, false]),
        None => Field::line(key, name).example(default.as_deref().unwrap_or_default()),
    };
    let notes = [
        spec.description.clone(),
        matches!(kind, ParamType::Integer | ParamType::Number).then(|| format!("Type: {kind}.")),
        default.is_none().then(|| "Required.".into()),
    ];
    field.hint(&notes.into_iter().flatten().collect::<Vec<_>>().join(" "))
}

impl JobForm {
    pub fn new(values: Values, job: JobSpec) -> Self {
        let duration = |seconds: Option<u32>| seconds.map(time::duration);
        let options = [
            ("target", Some(job.target.clone())),
            ("module", Some(if job.module.is_empty() { SHELL.into() } else { job.module.clone() })),
            ("run_as", job.run_as.clone()),
            ("batch", job.batch.clone()),
            ("batch_wait", duration(job.batch_wait_s)),
            ("max_failures", job.max_failures.clone()),
            ("timeout", duration(job.timeout_s)),
            ("deliver_within", duration(job.deliver_within_s)),
            ("secrets", Some(pair_texts(job.secrets.iter().flatten()).join("\n"))),
            ("reason", job.reason.clone()),
        ];
        options.into_iter().for_each(|(name, value)| values.set(name, &value.unwrap_or_default()));
        job.params
            .iter()
            .flatten()
            .for_each(|(name, value)| values.set(&format!("{} {name}", job.module), value));
        Self {
            values,
            modules: load(live::CONFIG, || ListModules { cursor: None, limit: ALL }),
            origin: StoredValue::new(job),
        }
    }

    /// Each with its parameter's name.
    fn params(self) -> Vec<(String, Field)> {
        let module = self.values.text("module");
        let field =
            |name: &str, make: &dyn Fn(&str) -> Field| (name.to_owned(), make(&format!("{module} {name}")));
        let path = || field("path", &|key| Field::line(key, "Path on the host").example("/etc/motd"));
        let mut fields = match module.as_str() {
            SHELL
                if self
                    .origin
                    .with_value(|job| job.params.iter().any(|params| params.contains_key("script"))) =>
            {
                vec![field("script", &|key| Field::area(key, "Script"))]
            }
            SHELL => vec![field("command", &|key| Field::area(key, "Command").example("uptime"))],
            GET => vec![path()],
            UPDATE => vec![field("version", &|key| Field::line(key, "Version"))],
            PUT => vec![
                field("digest", &|key| Field::file(key, "File")),
                path(),
                field("mode", &|key| Field::line(key, "Mode").example("644")),
                field("owner", &|key| Field::line(key, "Owner")),
            ],
            _ => {
                let modules = self.modules.get().unwrap_or_default();
                let version = modules
                    .items
                    .iter()
                    .find(|known| known.name == module)
                    .and_then(|known| known.active.as_ref().or(known.trial.as_ref()));
                let declared = version.and_then(|version| version.manifest.params.as_ref());
                declared
                    .into_iter()
                    .flatten()
                    .map(|(name, spec)| field(name, &|key| param_field(key, name, spec)))
                    .collect()
            }
        };
        let origin = self.origin.get_value();
        for name in origin.params.iter().flatten().map(|(name, _)| name).filter(|_| origin.module == module) {
            if fields.iter().all(|(known, _)| known != name) && name != "script" {
                fields.push(field(name, &|key| Field::area(key, name)));
            }
        }
        fields
    }

    pub fn show(self) -> View {
        let values = self.values;
        let names = Memo::new(move |_| {
            let published = self.modules.get().unwrap_or_default();
            let usable =
                published.items.iter().filter(|module| module.active.is_some() || module.trial.is_some());
            BUILT_IN
                .iter()
                .map(|name| name.to_string())
                .chain(usable.map(|module| module.name.clone()))
                .collect::<Vec<_>>()
        });
        let about = dynamic(move || {
            let modules = self.modules.get().unwrap_or_default();
            let module = modules.items.iter().find(|module| module.name == values.text("module"));
            module
                .and_then(|module| module.active.as_ref()?.manifest.description.as_ref())
                .map(|text| text!["quiet"; text])
                .view()
        });
        let options = vec![
            Field::line("batch", "Batches").example("1,10%,50%").hint("The last size repeats."),
            Field::line("max_failures", "Failures allowed").example("0").hint("A number or a share."),
            Field::line("batch_wait", "Between batches").example("30s"),
            Field::line("run_as", "Run as").hint("The default is the agent's user."),
            Field::line("timeout", "Timeout").example("1h"),
            Field::line("deliver_within", "Deliver within").hint("How long to wait for an offline host."),
        ];
        let secrets = Field::area("secrets", "Secrets")
            .example("PGPASSWORD=prod-db")
            .hint("VARIABLE=NAME on each line.");
        let has_options =
            ["batch", "max_failures", "batch_wait", "run_as", "timeout", "deliver_within", "secrets"]
                .iter()
                .any(|name| values.optional(name).is_some());
        stack![
            Field::target("target", "Target").show(values),
            keyed(
                move || names.get().join(" "),
                move || Field::choice("module", "Module", None, names.get()).show(values)
            ),
            about,
            keyed(
                move || format!(
                    "{} {}",
                    values.text("module"),
                    joined(self.params().iter().map(|(name, _)| name))
                ),
                move || self
                    .params()
                    .into_iter()
                    .map(|(_, field)| field.show(values))
                    .collect::<Vec<_>>()
                    .view(),
            ),
            fold(
                "Batches, user, timeouts and secrets",
                has_options,
                parts![grid(values, options), secrets.show(values)]
            ),
            Field::line("reason", "Reason").hint("For the audit log and for approvers.").show(values),
        ]
    }

    pub fn spec(self) -> Result<JobSpec> {
        let (values, module, origin) = (self.values, self.values.text("module"), self.origin.get_value());
        let was_given = |name: &String| {
            origin.module == module
                && origin.params.as_ref().and_then(|params| params.get(name)).is_some_and(String::is_empty)
        };
        let typed =
            self.params().into_iter().map(|(name, _)| (values.exact(&format!("{module} {name}")), name));
        let params: BTreeMap<String, String> = typed
            .filter(|(value, name)| !value.is_empty() || was_given(name))
            .map(|(value, name)| (name, value))
            .collect();
        if module == PUT && !params.contains_key("digest") {
            return Err(Error::invalid("choose a file, and wait until it has been uploaded"));
        }
        let job = JobSpec {
            target: values.text("target"),
            params: Some(params).filter(|params| !params.is_empty()),
            timeout_s: values.seconds("timeout")?,
            deliver_within_s: values.seconds("deliver_within")?,
            run_as: values.optional("run_as"),
            batch: values.optional("batch"),
            batch_wait_s: values.seconds("batch_wait")?,
            max_failures: values.optional("max_failures"),
            secrets: values.pairs("secrets")?,
            reason: values.optional("reason"),
            module,
        };
        job.target.parse::<drover_model::target::Target>().and(job.validate()).map(|()| job)
    }
}
