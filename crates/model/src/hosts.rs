//! Hosts, and the tokens that enrol them.

use std::collections::BTreeMap;

use crate::{Page, Timestamp};

outputs! {
    /// A managed machine.
    pub struct Host {
        /// Never used again, even if the name is.
        pub id: String,
        pub name: String,
        pub online: bool,
        /// Whether its agent is registered in ZooKeeper. Null with no ZooKeeper, or while that is down.
        pub registered: Option<bool>,
        /// The scheduler that has its link.
        pub scheduler_id: Option<String>,
        pub revoked: bool,
        /// Set by admins. They may decide access.
        pub labels: BTreeMap<String, String>,
        /// Reported by the agent. They never decide access.
        pub facts: BTreeMap<String, String>,
        /// The agent's version.
        pub version: Option<String>,
        /// How far the host's clock is ahead of the scheduler's, while it is online.
        pub clock_skew_ms: Option<i64>,
        pub enrolled_at: Timestamp,
        pub last_seen_at: Timestamp,
        pub certificate_expires_at: Timestamp,
        /// The host is removed once it has been offline for this long.
        pub ephemeral_s: Option<u32>,
        /// The latest refused attempt to use this host's name or identity.
        pub conflict: Option<Conflict>,
    }

    pub struct Conflict {
        pub at: Timestamp,
        pub address: String,
        pub reason: String,
    }

    pub struct JoinToken {
        pub id: String,
        /// Given once, when the token is made.
        pub token: Option<String>,
        pub uses_left: u32,
        pub labels: BTreeMap<String, String>,
        pub names: Option<String>,
        pub ephemeral_s: Option<u32>,
        pub created_by: String,
        pub created_at: Timestamp,
        pub expires_at: Timestamp,
    }
}

impl Host {
    pub fn is_mismatched(&self) -> bool {
        self.registered == Some(!self.online)
    }

    pub fn state(&self) -> &'static str {
        match self {
            Self { revoked: true, .. } => "revoked",
            Self { online: true, .. } => "online",
            _ => "offline",
        }
    }
}

inputs! {
    pub struct HostChange {
        /// Labels to set. A null value removes the label, and those not named stay.
        pub labels: BTreeMap<String, Option<String>>,
    }

    pub struct NewJoinToken {
        /// How many hosts it can enrol. The default is 1.
        pub uses: Option<u32>,
        /// The default is one hour.
        pub ttl_s: Option<u32>,
        /// Given to each host that it enrols.
        pub labels: Option<BTreeMap<String, String>>,
        /// A pattern that the hosts' names must match, such as `web-*`.
        pub names: Option<String>,
        /// Remove each of its hosts once it has been offline for this long.
        pub ephemeral_s: Option<u32>,
    }
}

operations! {
    /// Lists the hosts that you can see, by name.
    ListHosts "hosts" Get "/hosts" "host.list" {
        pub target: Option<String>,
        /// Only those for which `online` and `registered` disagree, or only the others.
        pub mismatched: Option<bool>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Host>;

    /// Shows one host.
    GetHost "host" Get "/hosts/{name}" "host.read" { pub name: String } -> Host;

    /// Changes a host's labels.
    UpdateHost "updateHost" Patch "/hosts/{name}" "host.label" { pub name: String, pub input: HostChange } -> Host;

    /// Cuts a host's link and refuses its key for good. The host stays listed, and its name stays taken.
    RevokeHost "revokeHost" Post "/hosts/{name}/revoke" "host.revoke" { pub name: String } -> Host;

    /// Clears a host's conflict. If that came from another machine or folder with its key, the host has moved there.
    AcceptHost "acceptHost" Post "/hosts/{name}/accept" "host.accept" { pub name: String } -> Host;

    /// Revokes a host and frees its name. Its history stays.
    RemoveHost "removeHost" Delete "/hosts/{name}" "host.remove" { pub name: String } -> Host;

    /// Makes a token that enrols hosts.
    CreateJoinToken "createJoinToken" Post "/join-tokens" "join_token.create" { pub input: Option<NewJoinToken> } -> JoinToken;

    /// Lists the join tokens that can still be used.
    ListJoinTokens "joinTokens" Get "/join-tokens" "join_token.list" {
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<JoinToken>;

    /// Revokes a join token. The hosts that it enrolled stay.
    RevokeJoinToken "revokeJoinToken" Delete "/join-tokens/{id}" "join_token.revoke" { pub id: String } -> JoinToken;
}
