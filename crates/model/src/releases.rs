//! Releases: signed builds, their keys, their way to agents and schedulers, and backups.

use std::collections::BTreeMap;

use crate::files::FileChunk;
use crate::jobs::{ExecutionState, Job, JobSpec, JobState, UPDATE};
use crate::names::{self, shorten};
use crate::{Error, Page, Result, Timestamp};

pub const DEFAULT_BATCH: &str = "1,10%,50%";
/// For a new build to be back at work.
pub const DEFAULT_WITHIN_S: u32 = 60;
pub const MAX_WITHIN_S: u32 = 3600;
pub const MAX_RELEASE_BYTES: u64 = 512 << 20;

words! {
    pub enum Component {
        Agent = "agent",
        Server = "server",
    }
}

impl Component {
    pub fn program(self) -> &'static str {
        match self {
            Self::Agent => "drover-agent",
            Self::Server => "drover",
        }
    }
}

inputs! {
    pub struct NewReleaseKey {
        /// Ed25519, in hex.
        pub public_key: String,
        /// By the key that it replaces. The first has none.
        pub signature: Option<String>,
    }

    pub struct NewRelease {
        pub component: Component,
        /// What the build prints for `--version`.
        pub version: String,
        /// Such as `linux-x86_64` or `windows-x86_64`.
        pub platform: String,
        /// Of the build, from its upload.
        pub digest: String,
        /// Over the other four, by the release key.
        pub signature: String,
    }

    pub struct NewDesiredVersion {
        pub version: String,
        /// The default is `*`.
        pub target: Option<String>,
        /// The default is `1,10%,50%`.
        pub batch: Option<String>,
        /// For a new build to reconnect. The default is 60.
        pub within_s: Option<u32>,
    }

    pub struct NewSchedulerRollout {
        pub version: String,
        /// For a new build to be ready. The default is 60.
        pub within_s: Option<u32>,
    }
}

outputs! {
    pub struct ReleaseKey {
        pub public_key: String,
        pub signature: Option<String>,
        pub added_by: String,
        pub added_at: Timestamp,
    }

    /// A signed build of the agent or the scheduler.
    pub struct Release {
        pub component: Component,
        pub version: String,
        pub platform: String,
        pub digest: String,
        pub size: u64,
        pub signature: String,
        /// The key that signed it. Once that is replaced, the release must be published again.
        pub public_key: String,
        pub published_by: String,
        pub published_at: Timestamp,
    }

    /// The version that agents are brought to whenever they are online with another.
    pub struct DesiredVersion {
        pub version: String,
        pub target: String,
        pub batch: Option<String>,
        pub within_s: Option<u32>,
        pub set_by: String,
        pub set_at: Timestamp,
        /// The latest job that it started.
        pub job_id: Option<String>,
        /// Why it has stopped. It starts nothing more until it is set again.
        pub problem: Option<String>,
    }

    pub struct SchedulerRollout {
        pub id: String,
        pub version: String,
        pub within_s: u32,
        pub state: JobState,
        pub started_by: String,
        pub started_at: Timestamp,
        /// When it last moved on.
        pub changed_at: Timestamp,
        pub schedulers: Vec<SchedulerUpdate>,
    }

    pub struct SchedulerUpdate {
        /// Its `--peer-address`, which outlasts a restart as its id does not.
        pub address: String,
        pub from_version: String,
        pub state: ExecutionState,
        pub error: Option<String>,
    }

    pub struct VersionCount {
        pub version: String,
        pub platform: String,
        pub hosts: u32,
        pub online: u32,
    }

    /// What runs where, and what is under way.
    pub struct Versions {
        /// Of the hosts that you can see.
        pub agents: Vec<VersionCount>,
        pub desired: Option<DesiredVersion>,
        /// The latest `agent-update` jobs, newest first.
        pub agent_rollouts: Vec<Job>,
        /// The latest.
        pub scheduler_rollout: Option<SchedulerRollout>,
    }

    /// Lines to paste on a new host, each with a join token in place of `TOKEN`. Null where there is no build.
    pub struct Installer {
        pub sh: Option<String>,
        pub powershell: Option<String>,
    }
}

impl Installer {
    pub fn with_token(line: &str, token: &str) -> String {
        line.rsplit_once("TOKEN").map_or(line.into(), |(before, after)| format!("{before}{token}{after}"))
    }
}

/// A job that updates agents.
pub fn rollout(version: &str, target: &str, within_s: Option<u32>) -> JobSpec {
    let within = within_s.map(|seconds| ("within_s".into(), seconds.to_string()));
    let params = [("version".into(), version.into())].into_iter().chain(within).collect();
    JobSpec { target: target.into(), module: UPDATE.into(), params: Some(params), ..JobSpec::default() }
}

pub fn within_s(params: &BTreeMap<String, String>) -> Result<u32> {
    let given = params.get("within_s").map(|text| text.parse().unwrap_or_default());
    names::within("within_s", given, 1..=MAX_WITHIN_S).map(|()| given.unwrap_or(DEFAULT_WITHIN_S))
}

pub fn validate_update(params: &BTreeMap<String, String>) -> Result<()> {
    if let Some(unknown) = params.keys().find(|name| !["version", "within_s"].contains(&name.as_str())) {
        return Err(Error::invalid(format!(
            "`{UPDATE}` has no parameter `{}`; it has version, within_s",
            shorten(unknown, 80)
        )));
    }
    let version =
        params.get("version").ok_or_else(|| Error::invalid(format!("`{UPDATE}` needs `version`")))?;
    validate_version(version).and(within_s(params).map(drop))
}

pub fn validate_version(version: &str) -> Result<()> {
    names::identifier("a version", version)?;
    // A host's version is stored with no more than this.
    if version.len() > 64 { Err(Error::invalid("a version is at most 64 bytes")) } else { Ok(()) }
}

/// What a program is for, by the start of its file. `None` if that is no ELF or PE header of a known machine.
pub fn platform_of(file: &[u8]) -> Option<&'static str> {
    let number = |at: usize| Some(u16::from_le_bytes(*file.get(at..)?.first_chunk()?));
    if file.starts_with(b"\x7fELF") {
        return match number(18)? {
            0x3e => Some("linux-x86_64"),
            0xb7 => Some("linux-aarch64"),
            _ => None,
        };
    }
    let header = usize::from(number(0x3c).filter(|_| file.starts_with(b"MZ"))?);
    match number(header + 4).filter(|_| file[header..].starts_with(b"PE\0\0"))? {
        0x8664 => Some("windows-x86_64"),
        0xaa64 => Some("windows-aarch64"),
        _ => None,
    }
}

operations! {
    /// Lists the release keys, the oldest first. The last signs releases.
    ListReleaseKeys "releaseKeys" Get "/release-keys" "release_key.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<ReleaseKey>;

    /// Registers the public half of the release key, or replaces it on the strength of the old one's signature.
    AddReleaseKey "addReleaseKey" Post "/release-keys" "release_key.add" { pub input: NewReleaseKey } -> ReleaseKey;

    /// Publishes an uploaded build.
    PublishRelease "publishRelease" Post "/releases" "release.publish" { pub input: NewRelease } -> Release;

    /// Lists the releases, newest first.
    ListReleases "releases" Get "/releases" "release.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<Release>;

    /// Withdraws a release. Machines that run it go on doing so.
    RemoveRelease "removeRelease" Delete "/releases/{component}/{version}/{platform}" "release.remove" {
        pub component: Component,
        pub version: String,
        pub platform: String,
    } -> Release;

    /// Shows the versions across the fleet, and the latest rollouts. An `agent-update` job rolls a version out to agents.
    GetVersions "versions" Get "/versions" "versions.read" {} -> Versions;

    /// Keeps agents at a version, also those that come online later.
    SetDesiredVersion "setDesiredVersion" Put "/desired-version" "desired_version.set" { pub input: NewDesiredVersion } -> DesiredVersion;

    /// Stops keeping agents at a version. Its job must have ended.
    RemoveDesiredVersion "removeDesiredVersion" Delete "/desired-version" "desired_version.remove" {} -> DesiredVersion;

    /// Updates the schedulers one at a time, the leader last, and stops at the first failure.
    StartSchedulerRollout "startSchedulerRollout" Post "/scheduler-rollout" "scheduler_rollout.start" { pub input: NewSchedulerRollout } -> SchedulerRollout;

    /// Updates no more schedulers. One that has begun goes on, and a rollout that has ended stays as it is.
    CancelSchedulerRollout "cancelSchedulerRollout" Delete "/scheduler-rollout" "scheduler_rollout.cancel" {} -> SchedulerRollout;

    /// Gives the lines that download, check, install and enrol an agent.
    GetInstaller "installer" Get "/installer" "installer.read" {} -> Installer;

    /// Gives all that is in the database as it stood at one moment, for `drover restore`. The key file is not in it.
    DownloadBackup "backup" Get "/backup" "backup.download" {} -> FileChunk;
}
