//! Reading hosts' crontabs, and importing them.

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

fn import(fleet: &Fleet, arguments: &[&str]) -> Value {
    serde_json::from_str(&fleet.cli(&[&["cron", "import", "--json"], arguments].concat()).stdout).unwrap()
}

fn counts(imported: &Value) -> [usize; 4] {
    ["created", "extended", "unchanged", "rejected"].map(|list| imported[list].as_array().unwrap().len())
}

#[test]
fn an_imported_line_does_what_it_did_under_cron() {
    let fleet = Fleet::of(1);
    let crontab = "# nightly\r\nSHELL=/bin/bash\nGREETING = \" it's me \"\nPGPASSWORD=hunter2\nCRON_TZ=Asia/Tokyo\n\
                   30 2 * * mon-fri echo \"[$GREETING]\" ${BASH_VERSION:+bash} 50\\%; cat%one%two\n0 25 * * * late\nnonsense\n";
    std::fs::write(fleet.path("crontab"), crontab).unwrap();
    let first = fleet.cli(&["cron", "import", "h1", "crontab"]);
    assert!(
        first.code == 1
            && first.stderr.contains("line 7: cannot read the rule")
            && first.stderr.contains("line 8"),
        "{first:?}"
    );
    assert_eq!(counts(&import(&fleet, &["h1", "crontab"])), [0, 0, 1, 2]);
    let [cron] = &fleet.api.list("/crons")[..] else { panic!() };
    assert_eq!(
        json!([cron["state"], cron["rule"], cron["zone"], cron["mode"]]),
        json!(["paused", "30 2 * * mon-fri", "Asia/Tokyo", "agent"])
    );
    assert_eq!(fleet.cli(&["cron", "run", id(cron)]).stdout, "[ it's me ] bash 50%\none\ntwo\n");
    assert!(!fleet.api.get("/audit/export").text().contains("hunter2"));
}

#[test]
fn the_hosts_own_lines_are_listed_and_merged() {
    let mut fleet = Fleet::of(0);
    for host in ["h1", "h2", "h3"] {
        let files = [
            ("etc/crontab", "17 * * * * root cd / && run-parts /etc/cron.hourly\n".to_owned()),
            ("etc/cron.d/own", format!("@daily root /opt/{host}\n")),
            ("etc/cron.d/own.dpkg-old", "@daily root stale\n".into()),
            ("var/spool/cron/crontabs/daemon", "@reboot start\n".into()),
        ];
        for (path, text) in files {
            let path = fleet.path(&format!("{host}-root/{path}"));
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
        }
        fleet.add(&[host], &["--crontab-root", &fleet.here(&format!("@/{host}-root"))]);
    }
    let listed = fleet.api.get("/hosts/h1/crontabs").ok()["items"].as_array().unwrap().clone();
    assert_eq!(
        (column(&listed, "path"), column(&listed, "user")),
        ("/etc/crontab /etc/cron.d/own /var/spool/cron/crontabs/daemon".into(), "- - daemon".into())
    );
    let ann = fleet.user("ann", &[json!({"role": "operator", "hosts": "*", "run_as": ["daemon"]})]);
    ann.get("/hosts/h1/crontabs").refused(403, "as root");
    ann.post("/cron-imports", json!({"target": "*"})).refused(403, "as root");

    assert_eq!(counts(&import(&fleet, &["h1,h2"])), [4, 0, 0, 0]);
    assert_eq!(counts(&import(&fleet, &["*"])), [1, 2, 2, 0]);
    fleet.agents[2].process.kill();
    fleet.await_online("h3", false);
    assert_eq!(counts(&import(&fleet, &["*"])), [0, 0, 4, 1]);
    let crons = fleet.api.list("/crons");
    let [.., hourly, at_boot] = &crons[..] else { panic!() };
    assert_eq!(
        json!([hourly["job"]["target"], hourly["zone"], at_boot["job"]["run_as"]]),
        json!(["h1,h2,h3", fleet.host("h1")["facts"]["zone"], "daemon"])
    );
}
