//! Secrets. Their values go in, and come out only on hosts.

use crate::{Page, Timestamp};

pub const MAX_SECRET_BYTES: usize = 64 << 10;

inputs! {
    pub struct SecretSpec {
        pub value: String,
        /// A target of names and labels: the only hosts that may be given it.
        pub hosts: String,
    }
}

outputs! {
    pub struct Secret {
        pub name: String,
        pub hosts: String,
        pub set_by: String,
        pub set_at: Timestamp,
    }
}

operations! {
    /// Makes or replaces a secret. What is sent to a host from now on has the new value.
    SetSecret "setSecret" Put "/secrets/{name}" "secret.set" { pub name: String, pub input: SecretSpec } -> Secret;

    /// Lists the secrets that you may use or manage, without their values.
    ListSecrets "secrets" Get "/secrets" "secret.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<Secret>;

    /// Removes a secret. Work that needs it goes to no further host.
    RemoveSecret "removeSecret" Delete "/secrets/{name}" "secret.remove" { pub name: String } -> Secret;
}
