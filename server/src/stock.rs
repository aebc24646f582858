//! What the scheduler can give a host besides an instruction: modules, files, secrets, settings and releases.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use drover_model::host_config::{self, DEFAULT_OUTPUT_LIMIT_BYTES, HostConfig, HostSettings};
use drover_model::jobs::{BUILT_IN, JobSpec, PUT, REBOOT, SHELL, UPDATE};
use drover_model::modules::{Language, ModuleVersion};
use drover_model::names::shorten;
use drover_model::target::Target;
use drover_model::{Error, Result};
use drover_schema::{Blob, Configuration, Instruct, SignedBuild};
use drover_store::Reader;
use drover_store::directory::News;
use drover_store::documents::{ModuleRecord, SecretRecord, VersionRecord};
use drover_store::files::FileRecord;
use drover_store::releases::{SHELF_ID, Shelf};
use rpds::RedBlackTreeMapSync;
use serde_json::json;

use crate::fleet::Host;
use crate::keys::Keys;
use crate::updates;
use crate::uploads::Uploads;

#[derive(Default)]
pub struct LiveModule {
    pub record: ModuleRecord,
    trial_target: Option<Target>,
    pub versions: HashMap<String, ModuleVersion>,
}

#[derive(Clone, Default)]
pub struct Stock {
    pub modules: Arc<BTreeMap<String, LiveModule>>,
    pub files: Uploads,
    /// By name, each with its hosts.
    pub secrets: RedBlackTreeMapSync<String, (SecretRecord, Target)>,
    /// By scope. None is ever removed, so the sum of their versions only rises.
    pub configs: RedBlackTreeMapSync<String, HostConfig>,
    pub config_version: i64,
    pub shelf: Arc<Shelf>,
}

impl LiveModule {
    pub fn active(&self) -> Option<&ModuleVersion> {
        self.versions.get(self.record.active.as_ref()?)
    }

    pub fn trial(&self) -> Option<&ModuleVersion> {
        self.versions.get(&self.record.trial.as_ref()?.0)
    }

    pub fn in_use(&self) -> impl Iterator<Item = &ModuleVersion> {
        self.active().into_iter().chain(self.trial())
    }
}

/// Lets one host fetch one file.
pub fn ticket(keys: &Keys, digest: &str, host_id: &str) -> String {
    keys.digest(&json!(["file", digest, host_id]))
}

/// Binds a sealed value to its secret's name.
pub fn secret_purpose(name: &str) -> String {
    format!("secret {name}")
}

async fn load_modules(reader: &mut Reader) -> Result<BTreeMap<String, LiveModule>> {
    let mut modules = BTreeMap::new();
    for record in reader.documents::<ModuleRecord>().await? {
        let trial_target = record.trial.as_ref().map(|(_, hosts)| hosts.parse()).transpose()?;
        modules.insert(record.name.clone(), LiveModule { record, trial_target, versions: HashMap::new() });
    }
    for VersionRecord { version, .. } in reader.documents().await? {
        if let Some(module) = modules.get_mut(&version.manifest.name) {
            module.versions.insert(version.manifest.version.clone(), version);
        }
    }
    Ok(modules)
}

impl Stock {
    pub async fn take(&mut self, news: &mut News<'_>) -> Result<()> {
        if news.has::<ModuleRecord>() || news.has::<VersionRecord>() {
            self.modules = load_modules(news.reader()).await?.into();
        }
        self.files.take(news.of().await?)?;
        let (names, secrets) = news.of::<SecretRecord>().await?;
        names.iter().for_each(|name| _ = self.secrets.remove_mut(name));
        for record in secrets {
            let hosts = record.secret.hosts.parse()?;
            self.secrets.insert_mut(record.secret.name.clone(), (record, hosts));
        }
        for config in news.of::<HostConfig>().await?.1 {
            let before = self.configs.get(&config.scope).map_or(0, |before| before.version);
            self.config_version += i64::from(config.version) - i64::from(before);
            self.configs.insert_mut(config.scope.clone(), config);
        }
        if news.has::<Shelf>() {
            self.shelf = Arc::new(news.reader().document(SHELF_ID).await?.unwrap_or_default());
        }
        Ok(())
    }

    pub fn module(&self, name: &str) -> Result<&LiveModule> {
        self.modules
            .get(name)
            .ok_or_else(|| Error::not_found(format!("there is no module `{}`", shorten(name, 80))))
    }

    pub fn version(&self, module: &str, version: Option<&String>) -> Option<&ModuleVersion> {
        self.modules.get(module)?.versions.get(version?)
    }

    /// The version that a new job gets on this host. A built-in module has none.
    pub fn version_on(&self, name: &str, host: &Host) -> Result<Option<&ModuleVersion>> {
        if BUILT_IN.contains(&name) {
            return Ok(None);
        }
        let module = self.module(name).map_err(|error| {
            Error::invalid(format!(
                "{error}; `drover module list` shows those besides {}",
                BUILT_IN.join(", ")
            ))
        })?;
        let is_on_trial = module.trial_target.as_ref().is_some_and(|target| target.matches(host.candidate()));
        let version = if is_on_trial { module.trial() } else { module.active() };
        version.map(Some).ok_or_else(|| {
            Error::invalid(format!("no version of `{name}` is active on {}", host.record.name))
        })
    }

    /// For what writes to a Windows console. The other modules speak UTF-8 everywhere.
    pub fn code_page(&self, module: &str, host: &Host) -> Option<u16> {
        let code_page = host.contact.facts.get("code_page")?.parse().ok()?;
        let is_script = |version: Option<&ModuleVersion>| {
            version.is_some_and(|version| version.manifest.language == Language::Shell)
        };
        ([SHELL, REBOOT].contains(&module) || self.version_on(module, host).is_ok_and(is_script))
            .then_some(code_page)
    }

    pub fn file(&self, digest: &str) -> Result<FileRecord> {
        self.files.get(digest).ok_or_else(|| no_such_file(digest))
    }

    /// Each variable with its secret, if this host may have them all.
    pub fn secrets_on<'a>(
        &'a self,
        job: &'a JobSpec,
        host: &Host,
    ) -> Result<Vec<(&'a String, &'a SecretRecord)>> {
        let find = |(variable, name): (&'a String, &String)| match self.secrets.get(&name.to_lowercase()) {
            Some((record, hosts)) if hosts.matches(host.candidate()) => Ok((variable, record)),
            Some(_) => Err(Error::forbidden(format!("the secret `{name}` is not for {}", host.record.name))),
            None => Err(Error::invalid(format!("there is no secret `{name}`"))),
        };
        job.secrets.iter().flatten().map(find).collect()
    }

    /// Adds what the host needs to carry out the job with this version of its module.
    pub fn equip(
        &self,
        keys: &Keys,
        job: &JobSpec,
        version: Option<&ModuleVersion>,
        host: &Host,
        mut instruct: Instruct,
    ) -> Result<Instruct> {
        let blob = |digest: &str| {
            let size = self.file(digest)?.file.size as i64;
            Ok::<_, Error>(Blob {
                digest: digest.into(),
                size,
                ticket: ticket(keys, digest, &host.record.id),
            })
        };
        if let Some(ModuleVersion { manifest, digest, .. }) = version {
            instruct.param = Some(manifest.fill(&instruct.param.unwrap_or_default())?);
            (instruct.module_version, instruct.module_package) =
                (Some(manifest.version.clone()), Some(blob(digest)?));
        }
        let content =
            instruct.param.as_ref().and_then(|params| params.get("digest")).filter(|_| job.module == PUT);
        instruct.content = content.map(|digest| blob(digest)).transpose()?;
        if let Some(version) =
            instruct.param.as_ref().and_then(|params| params.get("version")).filter(|_| job.module == UPDATE)
        {
            let release = updates::release_for(&self.shelf, version, host)?.clone();
            instruct.content = Some(blob(&release.digest)?);
            instruct.build = Some(SignedBuild {
                version: release.version,
                platform: release.platform,
                signature: release.signature,
                keys: updates::chain(&self.shelf),
            });
        }
        for (variable, SecretRecord { secret, sealed }) in self.secrets_on(job, host)? {
            let value = keys.master.open(&secret_purpose(&secret.name), sealed);
            let value = value.ok_or_else(|| {
                Error::internal(format!("the secret `{}` cannot be decrypted", secret.name))
            })?;
            instruct.secrets.get_or_insert_default().insert(variable.clone(), value);
        }
        Ok(Instruct { config_version: Some(self.config_version), ..instruct })
    }

    /// The widest first.
    pub fn configs_of<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a HostConfig> {
        let configs = host_config::scopes_of(host.candidate()).filter_map(|scope| self.configs.get(&scope));
        configs.filter(|config| config.settings != HostSettings::default())
    }

    pub fn settings_of(&self, host: &Host) -> HostSettings {
        self.configs_of(host).fold(HostSettings::default(), |wider, config| wider.overlaid(&config.settings))
    }

    pub fn configuration(&self, host: &Host) -> Configuration {
        let HostSettings { max_running, output_limit_bytes, log_level, variables } = self.settings_of(host);
        Configuration {
            version: self.config_version,
            output_limit_bytes: output_limit_bytes.unwrap_or(DEFAULT_OUTPUT_LIMIT_BYTES).into(),
            variables: variables.unwrap_or_default(),
            max_running: max_running.map(Into::into),
            log_level: log_level.map(|level| level.to_string()),
        }
    }
}

pub fn no_such_file(digest: &str) -> Error {
    Error::not_found(format!("you have uploaded no file {:?}, or it is no longer kept", shorten(digest, 80)))
}
