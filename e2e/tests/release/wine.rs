//! A Wine prefix of a test's own, which stands for one Windows machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use drover_e2e::*;

use crate::*;

pub struct Wine {
    folder: PathBuf,
    locale: &'static str,
    pub agents: Vec<Process>,
}

/// A path of this machine, as Wine shows it.
pub fn on_z(path: &Path) -> String {
    format!("Z:{}", path.display()).replace('/', "\\")
}

impl Wine {
    /// The locale decides the code page: 437 for `en_US`, 936 for `zh_CN`.
    pub fn start(fleet: &Fleet, locale: &'static str) -> Self {
        let wine = Self { folder: fleet.path("wine"), locale, agents: Vec::new() };
        fs::create_dir(&wine.folder).unwrap();
        let compiled = wine.folder.join(format!("{locale}.UTF-8"));
        assert!(
            Command::new("localedef")
                .args(["-i", locale, "-f", "UTF-8"])
                .arg(compiled)
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(wine.run(&["wineboot", "--init"]), 0);
        fs::copy(built("bcryptprimitives.dll"), wine.drive_c().join("windows/system32/bcryptprimitives.dll"))
            .unwrap();
        // The first boot's service manager cannot start services.
        wine.cut_power();
        // It stays, as Windows does, while no program runs.
        assert!(wine.command("wineserver").arg("--persistent").status().unwrap().success());
        wine
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("WINEPREFIX", &self.folder)
            .env("WINEDEBUG", "-all")
            .env("WINEDLLOVERRIDES", "mscoree,mshtml=");
        command.env("LOCPATH", &self.folder).env("LC_ALL", format!("{}.UTF-8", self.locale));
        command
            .env("WINEPATH", on_z(&tool("WINDOWS_PYTHON")))
            .env("DROVER_REBOOT_COMMAND", "exit 1")
            .env_remove("DISPLAY");
        command
    }

    pub fn drive_c(&self) -> PathBuf {
        self.folder.join("drive_c")
    }

    /// Returns its exit code.
    pub fn run(&self, words: &[&str]) -> i32 {
        Process::start(self.command("wine").args(words), &self.folder.join("runs.log")).exit_code().unwrap()
    }

    /// Starts an agent in a console, and waits until it is online.
    pub fn add(&mut self, fleet: &Fleet, name: &str) {
        let mut agent = self.command("wine");
        agent.arg(built("drover-agent.exe")).args([
            "--name",
            name,
            "--data",
            &format!(r"C:\{name}"),
            "--join",
            &fleet.join_token(NONE),
        ]);
        self.agents.push(Process::start(&mut agent, &fleet.path(&format!("{name}.log"))));
        fleet.await_online(name, true);
    }

    /// Kills every process of this prefix.
    pub fn cut_power(&self) {
        let _ = self.command("wineserver").arg("--kill").status();
        let _ = self.command("wineserver").arg("--wait").status();
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "--- runs\n{}",
                String::from_utf8_lossy(&fs::read(self.folder.join("runs.log")).unwrap_or_default())
            );
        }
        self.cut_power();
    }
}
