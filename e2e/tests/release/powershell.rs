//! What a Windows host does with PowerShell, tried with `pwsh` on Linux, since Wine has none.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use drover_e2e::*;
use serde_json::json;

#[test]
fn case_20_powershell_gives_its_true_exit_code_and_no_false_success() {
    let fleet = Fleet::of(1);
    let run = |script: &str| {
        let job = json!({"target": "h1", "module": "shell", "params": {"script": format!("#!powershell\n{script}"), "text": "'$(x)"}});
        fleet.api.post("/jobs?wait=120", job).ok()["executions"]["items"][0].clone()
    };
    // Linux keeps 8 bits of a code. Under Wine, cmd shows that the agent passes on all 32.
    for (script, code) in [
        ("exit 42", 42),
        ("exit 3010", 3010 % 256),
        ("'fine'", 0),
        ("sh -c 'exit 7'", 7),
        ("sh -c 'exit 7'; exit 0", 0),
        ("throw 'no'", 1),
        ("Get-Item /no/such/file; exit 0", 1),
        ("if (", 1),
        ("no-such-program", 1),
    ] {
        assert_eq!(run(script)["exit_code"], code, "{script}");
    }
    assert_eq!(run("param($Name = '你好')\n\"$Name $env:DROVER_PARAM_TEXT\"")["stdout"], "你好 '$(x)\n");
    assert_eq!(fleet.cli(&["run", "h1", "--shell", "powershell", "--json", "--", "exit 42"]).code, 1);
    fs::write(fleet.path("Saved.PS1"), "\u{feff}$a = 6 * 7\r\n\"it is $a\"\r\n").unwrap();
    assert!(fleet.cli(&["run", "h1", "--script", "Saved.PS1"]).ok().contains("it is 42"));

    fleet.cli(&["module", "new", "echo", "--language", "shell"]).ok();
    fs::remove_file(fleet.path("echo/worker.sh")).unwrap();
    fleet.cli(&["module", "publish", "echo"]).ok();
    assert!(fleet.cli(&["call", "h1", "echo", "text=from PowerShell"]).ok().contains("from PowerShell"));
}

/// A script stands in for the agent, and another for `curl.exe`.
#[test]
fn the_pasted_line_checks_what_it_downloads_and_installs_the_service() {
    let fleet = Fleet::of(0);
    fs::write(fleet.path("agent"), fleet.here("#!/bin/sh\necho \"$0 $* $DROVER_JOIN\" > @/called\n"))
        .unwrap();
    fleet.cli(&["release", "keygen", "key"]).ok();
    fleet
        .cli(&[
            "release",
            "publish",
            "agent",
            "--component=agent",
            "--version=2",
            "--key=key",
            "--platform=windows-x86_64",
        ])
        .ok();
    let line = fleet.cli(&["join-token", "--install", "powershell"]).ok();
    let paste = |spoilt: &str| {
        let curl = format!(
            "#!/bin/sh\ncurl \"$@\" && chmod +x \"$4\" && case $2 in *{spoilt}*) echo >> \"$4\";; esac\n"
        );
        fs::write(fleet.path("curl.exe"), curl).unwrap();
        fs::set_permissions(fleet.path("curl.exe"), PermissionsExt::from_mode(0o755)).unwrap();
        let mut pwsh = Command::new("pwsh");
        pwsh.env("PATH", format!("{}:{}", fleet.here("@"), std::env::var("PATH").unwrap()))
            .env("ProgramFiles", fleet.path("programs"));
        Fleet::finish(pwsh.env("TMPDIR", fleet.path("")).args(["-NoProfile", "-Command", &line]), "")
    };
    assert!(paste("install.ps1").stderr.contains("The script does not match"));
    assert!(paste("/agent/").stderr.contains("The agent that arrived does not match"));
    assert!(!fleet.path("called").exists());
    paste("nothing").ok();
    let token = line.rsplit('\'').nth(1).unwrap();
    assert_eq!(
        fleet.lines("called"),
        [fleet.here(&format!("@/programs/Drover/drover-agent.exe --install-service {token}"))]
    );
}
