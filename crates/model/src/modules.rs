//! Modules that users publish: their manifests, their versions, and what their Processors record.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::jobs::BUILT_IN;
use crate::params::{self, ParamSpec};
use crate::schedule::Schedule;
use crate::{Error, Page, Result, Timestamp, names};

pub const MAX_RECORDS: usize = 1000;
pub const MAX_RECORD_BYTES: usize = 64 << 10;

/// The Worker of a Shell module on a Windows host.
pub const WINDOWS_WORKER: &str = "worker.ps1";

words! {
    pub enum Language {
        Shell = "shell",
        Python = "python",
        Java = "java",
        Csharp = "csharp",
    }
}

impl Language {
    /// The program that runs it, unless the manifest names another.
    pub fn interpreter(self) -> &'static str {
        match self {
            Self::Shell => "/bin/sh",
            Self::Python if cfg!(windows) => "python",
            Self::Python => "python3",
            Self::Java => "java",
            Self::Csharp => "dotnet",
        }
    }

    /// The source file of `Worker`, `Processor` or `Tasker`.
    pub fn file_of(self, part: &str) -> String {
        match self {
            Self::Shell => format!("{}.sh", part.to_lowercase()),
            Self::Python => format!("{}.py", part.to_lowercase()),
            Self::Java => format!("{part}.java"),
            Self::Csharp => format!("{part}.cs"),
        }
    }
}

files! {
    /// A package's `module.toml`.
    pub struct Manifest {
        pub name: String,
        pub version: String,
        pub language: Language,
        pub description: Option<String>,
        /// A program's name or path.
        pub interpreter: Option<String>,
        pub params: Option<BTreeMap<String, ParamSpec>>,
        /// The default is whether the package has the Processor's source file.
        pub processor: Option<bool>,
        pub tasker: Option<TaskerRule>,
    }

    pub struct TaskerRule {
        pub rule: String,
        pub zone: Option<String>,
    }
}

inputs! {
    pub struct Publication {
        /// Of an uploaded package: a gzipped tar file with `module.toml` at its top.
        pub digest: String,
        /// The default is true.
        pub activate: Option<bool>,
        /// Put it on trial on these hosts alone.
        pub hosts: Option<String>,
    }

    pub struct Activation {
        /// Without one, the module can no longer be called.
        pub version: Option<String>,
        /// Put it on trial on these hosts alone. Without this, any trial ends.
        pub hosts: Option<String>,
    }

    pub struct TaskerAccount {
        /// A service account, with whose grants the Tasker's queues run. Without one, the Tasker is off.
        pub account: Option<String>,
    }
}

outputs! {
    pub struct Module {
        pub name: String,
        pub active: Option<ModuleVersion>,
        /// What the hosts of `trial_hosts` run instead.
        pub trial: Option<ModuleVersion>,
        pub trial_hosts: Option<String>,
        /// While its Tasker is on: the service account, and the cron that fires it.
        pub tasker_account: Option<String>,
        pub cron_id: Option<String>,
    }

    /// A version never changes.
    pub struct ModuleVersion {
        pub manifest: Manifest,
        /// SHA-256 of the package.
        pub digest: String,
        pub size: u64,
        pub published_by: String,
        pub published_at: Timestamp,
    }

    /// What a Processor made of one result.
    pub struct Record {
        pub id: String,
        pub at: Timestamp,
        pub host: String,
        pub job_id: String,
        pub module_version: String,
        pub data: Value,
    }
}

impl Manifest {
    pub fn validate(&self) -> Result<()> {
        names::module(&self.name)?;
        if BUILT_IN.contains(&self.name.as_str()) {
            return Err(Error::invalid(format!("`{}` is the name of a built-in module", self.name)));
        }
        names::identifier("a version", &self.version)?;
        names::text("the description", self.description.as_deref())?;
        names::text("the interpreter", self.interpreter.as_deref())?;
        self.params.iter().flatten().try_for_each(|(name, param)| param.check(name))?;
        match self
            .tasker
            .as_ref()
            .map(|tasker| Schedule::new(&tasker.rule, tasker.zone.as_deref()))
            .transpose()?
        {
            Some(schedule) if schedule.is_at_boot() => {
                Err(Error::invalid("a Tasker's rule cannot be `@reboot`"))
            }
            _ => Ok(()),
        }
    }

    pub fn has_processor(&self) -> bool {
        self.processor == Some(true)
    }

    /// Whether a part of it runs on the scheduler.
    pub fn has_scheduler_parts(&self) -> bool {
        self.has_processor() || self.tasker.is_some()
    }

    pub fn program(&self) -> &str {
        self.interpreter.as_deref().unwrap_or(self.language.interpreter())
    }

    /// Checks a call's parameters, and adds the defaults.
    pub fn fill(&self, given: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
        let given = given.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
        params::fill(&format!("{} {}", self.name, self.version), &self.params, &given)
    }
}

/// A result has one error, however many reasons it failed for.
pub fn both_errors(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).reduce(|first, second| format!("{first}; {second}"))
}

/// What a Processor said of a result.
#[derive(Debug, Default, PartialEq)]
pub struct Judgement {
    pub records: Vec<Value>,
    pub failure: Option<String>,
}

impl Judgement {
    /// From what the Processor returned, or how it failed.
    pub fn of(answer: Result<String, String>) -> Self {
        answer.map_or_else(|why| Self::broken(&why), |text| Self::parse(&text))
    }

    /// Reads JSON Lines. Anything else fails the result, since it may have been meant to.
    fn parse(text: &str) -> Self {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Line {
            Record(serde_json::Map<String, Value>),
            Fail(String),
        }
        let mut judgement = Self::default();
        for line in serde_json::Deserializer::from_str(text).into_iter() {
            match line {
                Ok(Line::Record(record)) => judgement.records.push(record.into()),
                Ok(Line::Fail(why)) => judgement.failure = both_errors(judgement.failure, Some(why)),
                Err(error) => {
                    return Self::broken(&format!(
                        "each line must be {{\"record\": {{…}}}} or {{\"fail\": \"why\"}}: {error}"
                    ));
                }
            }
        }
        if judgement.records.len() > MAX_RECORDS
            || judgement.records.iter().any(|record| record.to_string().len() > MAX_RECORD_BYTES)
        {
            return Self::broken(&format!(
                "it may store {MAX_RECORDS} records of {MAX_RECORD_BYTES} bytes for one result"
            ));
        }
        judgement
    }

    fn broken(why: &str) -> Self {
        Self { records: Vec::new(), failure: Some(format!("the Processor failed: {why}")) }
    }
}

operations! {
    /// Publishes a version of a module. The same package may come again, and other content only as a new version.
    PublishModule "publishModule" Post "/modules" "module.publish" { pub input: Publication } -> ModuleVersion;

    /// Lists the modules that have been published.
    ListModules "modules" Get "/modules" "module.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<Module>;

    /// Shows a module, with its parameters.
    GetModule "module" Get "/modules/{name}" "module.read" { pub name: String } -> Module;

    /// Lists a module's versions, in the order in which they were published.
    ListModuleVersions "moduleVersions" Get "/modules/{name}/versions" "module.versions" {
        pub name: String,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<ModuleVersion>;

    /// Chooses the version that new jobs run. A job that has started keeps its own.
    ActivateModule "activateModule" Post "/modules/{name}/activate" "module.activate" { pub name: String, pub input: Activation } -> Module;

    /// Turns a module's Tasker on or off.
    SetTasker "setTasker" Put "/modules/{name}/tasker" "module.tasker" { pub name: String, pub input: TaskerAccount } -> Module;

    /// Lists what a module's Processor has stored, newest first.
    ListRecords "records" Get "/modules/{name}/records" "record.list" {
        pub name: String,
        pub host: Option<String>,
        pub since: Option<Timestamp>,
        /// Only records before this time.
        pub until: Option<Timestamp>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Record>;
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_processor_that_says_anything_else_fails_the_result() {
        let judged =
            Judgement::parse("{\"record\": {\"a\": 1}}\r\n\n{\"fail\": \"hot\"}\n{\"fail\": \"full\"}");
        assert_eq!(judged, Judgement { records: vec![json!({"a": 1})], failure: Some("hot; full".into()) });
        assert_eq!(Judgement::parse(" \n"), Judgement::default());
        for text in ["ok", "{\"fial\": \"x\"}", "{\"record\": 1}", &"{\"record\": {}}".repeat(1001)] {
            assert!(Judgement::parse(text).failure.unwrap().starts_with("the Processor failed"), "{text}");
        }
    }
}
