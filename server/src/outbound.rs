//! The HTTP client for webhooks and the identity provider. It blocks, so it runs on the blocking pool.

use std::sync::LazyLock;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

/// Follows no redirect: a request goes only where an admin said.
pub static HTTP: LazyLock<Agent> = LazyLock::new(|| {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_global(Some(Duration::from_secs(10)))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("drover/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
});

/// Refuses a URL over which a secret would cross the network in the clear.
pub fn checked_url(text: &str) -> drover_model::Result<url::Url> {
    let is_safe = |url: &url::Url| match (url.scheme(), url.host()) {
        ("https", Some(_)) | ("http", Some(url::Host::Domain("localhost"))) => true,
        ("http", Some(url::Host::Ipv4(address))) => address.is_loopback(),
        ("http", Some(url::Host::Ipv6(address))) => address.is_loopback(),
        _ => false,
    };
    let url = url::Url::parse(text).ok().filter(is_safe);
    url.ok_or_else(|| drover_model::Error::invalid("the URL must be https://, or http:// on loopback"))
}
