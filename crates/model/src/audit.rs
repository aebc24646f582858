//! The audit log.

use serde_json::Value;

use crate::{Page, Timestamp};

words! {
    /// How a request came. `agent` is a host's own doing, `system` the scheduler's, `console` the server's shell.
    pub enum Interface {
        Rest = "rest",
        Graphql = "graphql",
        Thrift = "thrift",
        Cli = "cli",
        Dashboard = "dashboard",
        Agent = "agent",
        System = "system",
        Console = "console",
    }
}

words! {
    pub enum ExportFormat {
        Jsonl = "jsonl",
        Csv = "csv",
    }
}

outputs! {
    /// One record of who did what.
    pub struct AuditEntry {
        /// Its place in the chain: 1, 2, 3, with no gaps.
        pub seq: i64,
        pub id: String,
        pub at: Timestamp,
        /// A user's name, or one of `@system`, `@console`, `@anonymous` and `@host:NAME`.
        pub actor: String,
        /// The id of the token or session that was used.
        pub token: Option<String>,
        pub address: Option<String>,
        pub interface: Interface,
        pub action: String,
        /// `ok` or `refused`; for the end of a job or an execution, its state.
        pub outcome: String,
        pub reason: Option<String>,
        /// The host that it concerns, if it is about just one.
        pub host: Option<String>,
        pub job_id: Option<String>,
        /// Depends on the action: parameters, hosts, approver, before and after.
        pub details: Value,
        /// SHA-256 of the previous entry's hash and this entry, in hex.
        pub hash: String,
        /// On a checkpoint: Ed25519 over `seq` and `hash`, in hex. It vouches for every entry up to here.
        pub signature: Option<String>,
    }

    pub struct AuditKey {
        /// Ed25519, as PEM.
        pub public_key: String,
    }

    pub struct Verification {
        pub ok: bool,
        /// How many entries were found sound.
        pub entries: u64,
        pub first_seq: Option<i64>,
        pub last_seq: Option<i64>,
        /// The first entry that was edited, removed or reordered.
        pub bad_seq: Option<i64>,
        pub problem: Option<String>,
        /// Of a filtered or CSV export: who made it, when, and with what filter.
        pub seal: Option<Value>,
    }
}

inputs! {
    /// A signed statement of how far the log reached. Kept elsewhere, it exposes a cut tail.
    pub struct Checkpoint {
        pub seq: i64,
        pub hash: String,
        pub signature: String,
    }

    pub struct Verify {
        pub checkpoint: Option<Checkpoint>,
    }
}

macro_rules! with_filter {
    ($(#[doc = $doc:literal])+ $name:ident $field:literal $path:literal $action:literal { $($fields:tt)* } -> $output:ty) => {
        operations! {
            $(#[doc = $doc])+
            $name $field Get $path $action {
                pub actor: Option<String>,
                pub host: Option<String>,
                /// Such as `job.create`, or `job` for all that start so.
                pub action: Option<String>,
                pub outcome: Option<String>,
                pub job_id: Option<String>,
                /// Words that the entry must all hold, in any letter case.
                pub text: Option<String>,
                pub since: Option<Timestamp>,
                /// Only entries before this time.
                pub until: Option<Timestamp>,
                /// Only entries after this `seq`, oldest first. A collector gives the last that it saw.
                pub after_seq: Option<i64>,
                $($fields)*
            } -> $output;
        }

        impl $name {
            pub fn filter(&self) -> AuditFilter {
                let Self { actor, host, action, outcome, job_id, text, since, until, after_seq, .. } = self.clone();
                AuditFilter { actor, host, action, outcome, job_id, text, since, until, after_seq }
            }
        }
    };
}

with_filter! {
    /// Searches the audit log, newest first.
    ListAudit "audit" "/audit" "audit.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<AuditEntry>
}

with_filter! {
    /// Streams the audit log, oldest first. A filtered or CSV export ends with a line that signs it.
    ExportAudit "auditExport" "/audit/export" "audit.export" { pub format: Option<ExportFormat> } -> String
}

outputs! {
    pub struct AuditFilter {
        pub actor: Option<String>,
        pub host: Option<String>,
        pub action: Option<String>,
        pub outcome: Option<String>,
        pub job_id: Option<String>,
        pub text: Option<String>,
        pub since: Option<Timestamp>,
        pub until: Option<Timestamp>,
        pub after_seq: Option<i64>,
    }
}

operations! {
    /// Gives the public key that verifies checkpoints and exports.
    GetAuditKey "auditKey" Get "/audit/key" "audit.key" {} -> AuditKey;

    /// Gives a checkpoint of the log as it stands.
    GetCheckpoint "auditCheckpoint" Get "/audit/checkpoint" "audit.checkpoint" {} -> Checkpoint;

    /// Checks every entry in the database.
    VerifyAudit "verifyAudit" Post "/audit/verify" "audit.verify" { pub input: Option<Verify> } -> Verification;
}
