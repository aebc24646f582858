//! What this machine says about itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use drover_runner::Account;
use nix::time::{ClockId, clock_gettime};

/// Never steps, goes on during suspend, and is the same in the agent and its keeper.
pub fn clock_ms() -> i64 {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has had this clock since 2.6.39");
    std::time::Duration::from(now).as_millis() as i64
}

/// Tells this installation from a copy of it on another machine or in another folder.
pub fn place(folder: &Path) -> String {
    let ids = ["/sys/class/dmi/id/product_uuid", "/etc/machine-id"].map(read).join("\n");
    hex::encode(ring::digest::digest(
        &ring::digest::SHA256,
        format!("{ids}\n{}", folder.display()).as_bytes(),
    ))
}

pub fn gather(boot_id_file: &Path) -> BTreeMap<String, String> {
    let memory_kib = field("/proc/meminfo", "MemTotal", ':').trim_end_matches(" kB").parse::<u64>();
    let facts = [
        ("os", std::env::consts::OS.to_owned()),
        ("arch", std::env::consts::ARCH.to_owned()),
        ("distribution", field("/etc/os-release", "ID", '=')),
        ("distribution_version", field("/etc/os-release", "VERSION_ID", '=')),
        ("kernel", read("/proc/sys/kernel/osrelease")),
        ("hostname", drover_startup::host_name()),
        ("addresses", addresses()),
        ("cpus", std::thread::available_parallelism().map(|count| count.to_string()).unwrap_or_default()),
        ("cpu_model", field("/proc/cpuinfo", "model name", ':')),
        ("memory_bytes", memory_kib.map(|kib| (kib * 1024).to_string()).unwrap_or_default()),
        ("boot_id", read(boot_id_file)),
        ("zone", iana_time_zone::get_timezone().unwrap_or_default()),
        (
            "runtimes",
            drover_runner::runtimes().iter().map(|language| language.as_str()).collect::<Vec<_>>().join(" "),
        ),
        ("user", Account::current().name),
    ];
    facts
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn field(path: &str, name: &str, separator: char) -> String {
    let text = read(path);
    let found =
        text.lines().filter_map(|line| line.split_once(separator)).find(|(key, _)| key.trim() == name);
    found.map_or("", |(_, value)| value.trim().trim_matches('"')).to_owned()
}

/// Leaves out loopback and link-local addresses, which say nothing about which host this is.
fn addresses() -> String {
    const MAX_ADDRESSES: usize = 64;
    let interfaces =
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let addresses: BTreeSet<IpAddr> = interfaces
        .filter_map(|address| match (address.as_sockaddr_in(), address.as_sockaddr_in6()) {
            (Some(v4), _) if !v4.ip().is_link_local() => Some(IpAddr::from(v4.ip())),
            (_, Some(v6)) if !v6.ip().is_unicast_link_local() => Some(IpAddr::from(v6.ip())),
            _ => None,
        })
        .filter(|address| !address.is_loopback())
        .collect();
    addresses.iter().take(MAX_ADDRESSES).map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
}
