//! Where Linux keeps its facts.

use nix::time::{ClockId, clock_gettime};

use super::read;

/// Never steps, goes on during suspend, and is the same in the agent and its keeper.
pub fn clock_ms() -> i64 {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has had this clock since 2.6.39");
    std::time::Duration::from(now).as_millis() as i64
}

pub fn machine_ids() -> String {
    ["/sys/class/dmi/id/product_uuid", "/etc/machine-id"].map(read).join("\n")
}

pub fn boot_id() -> String {
    read("/proc/sys/kernel/random/boot_id")
}

pub fn facts() -> [(&'static str, String); 5] {
    let memory_kib = field("/proc/meminfo", "MemTotal", ':').trim_end_matches(" kB").parse::<u64>();
    [
        ("distribution", field("/etc/os-release", "ID", '=')),
        ("distribution_version", field("/etc/os-release", "VERSION_ID", '=')),
        ("kernel", read("/proc/sys/kernel/osrelease")),
        ("cpu_model", field("/proc/cpuinfo", "model name", ':')),
        ("memory_bytes", memory_kib.map(|kib| (kib * 1024).to_string()).unwrap_or_default()),
    ]
}

fn field(path: &str, name: &str, separator: char) -> String {
    let text = read(path);
    let found =
        text.lines().filter_map(|line| line.split_once(separator)).find(|(key, _)| key.trim() == name);
    found.map_or("", |(_, value)| value.trim().trim_matches('"')).to_owned()
}
