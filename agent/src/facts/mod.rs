//! What this machine says about itself.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use drover_runner::Account;

pub use self::os::clock_ms;

/// Tells this installation from a copy of it on another machine or in another folder.
pub fn place(folder: &Path) -> String {
    let text = format!("{}\n{}", os::machine_ids(), folder.display());
    hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

/// Changes with each boot.
pub fn boot_id(file: Option<&Path>) -> String {
    file.map_or_else(os::boot_id, read)
}

pub fn gather(boot_id_file: Option<&Path>) -> BTreeMap<String, String> {
    let facts = [
        ("os", std::env::consts::OS.to_owned()),
        ("arch", std::env::consts::ARCH.to_owned()),
        ("hostname", drover_startup::host_name()),
        ("addresses", addresses()),
        ("cpus", std::thread::available_parallelism().map(|count| count.to_string()).unwrap_or_default()),
        ("boot_id", boot_id(boot_id_file)),
        ("zone", iana_time_zone::get_timezone().unwrap_or_default()),
        (
            "runtimes",
            drover_runner::runtimes().iter().map(|language| language.as_str()).collect::<Vec<_>>().join(" "),
        ),
        ("user", Account::current().name),
    ];
    let known = facts.into_iter().chain(os::facts()).filter(|(_, value)| !value.is_empty());
    known.map(|(name, value)| (name.to_owned(), value)).collect()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// Leaves out loopback and link-local addresses, which say nothing about which host this is.
fn addresses() -> String {
    const MAX_ADDRESSES: usize = 64;
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let addresses: BTreeSet<IpAddr> =
        interfaces.filter(|one| !one.is_loopback() && !one.is_link_local()).map(|one| one.ip()).collect();
    addresses.iter().take(MAX_ADDRESSES).map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
}
