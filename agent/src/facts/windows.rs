//! Where Windows keeps its facts.
#![allow(unsafe_code)]

use windows_registry::LOCAL_MACHINE;
use windows_sys::Win32::System::SystemInformation::{GetTickCount64, GlobalMemoryStatusEx, MEMORYSTATUSEX};

const VERSION_KEY: &str = r"SOFTWARE\Microsoft\Windows NT\CurrentVersion";

/// Never steps, goes on during sleep, and is the same in the agent and its keeper.
pub fn clock_ms() -> i64 {
    // SAFETY: it takes no arguments.
    unsafe { GetTickCount64() as i64 }
}

fn setting(key: &str, name: &str) -> String {
    LOCAL_MACHINE.open(key).and_then(|key| key.get_string(name)).unwrap_or_default().trim().into()
}

/// The firmware's id, and the installation's.
pub fn machine_ids() -> String {
    [
        setting(r"SYSTEM\HardwareConfig", "LastConfig"),
        setting(r"SOFTWARE\Microsoft\Cryptography", "MachineGuid"),
    ]
    .join("\n")
}

/// Windows has none, so the first to ask puts one in a key that lasts only until the next boot.
pub fn boot_id() -> String {
    let read = || {
        let key = LOCAL_MACHINE.options().read().write().create().volatile().open(r"SOFTWARE\DroverBoot")?;
        key.get_string("id").or_else(|_| {
            key.set_string("id", uuid::Uuid::new_v4().to_string())?;
            key.get_string("id")
        })
    };
    read().unwrap_or_default()
}

pub fn facts() -> [(&'static str, String); 6] {
    let mut memory = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure holds its own size.
    let is_known = unsafe { GlobalMemoryStatusEx(&mut memory) } != 0;
    [
        ("distribution", setting(VERSION_KEY, "ProductName")),
        ("distribution_version", setting(VERSION_KEY, "DisplayVersion")),
        ("kernel", setting(VERSION_KEY, "CurrentBuildNumber")),
        ("cpu_model", setting(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0", "ProcessorNameString")),
        ("memory_bytes", if is_known { memory.ullTotalPhys.to_string() } else { String::new() }),
        ("code_page", drover_runner::os::code_page().to_string()),
    ]
}
