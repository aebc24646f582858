//! The answers that sum up many hosts or jobs, and the events that only say "look again".

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

#[test]
fn sums_cover_what_the_caller_can_see_and_no_more() {
    let fleet = Fleet::of(4);
    let (api, ada) = (&fleet.api, fleet.user("ada", &operator("h1,h4")));
    api.send("PATCH", "/hosts/h2", json!({"labels": {"env": "prod"}})).ok();
    let index = api.get("/host-index?target=h1,h2").ok();
    assert_eq!((&index["names"], &index["terms"][0]), (&json!(["h1", "h2"]), &json!("env=prod")));
    assert!(!ada.get("/host-index").text().contains("prod"));
    assert_eq!(fleet.cli(&["hosts", "--names", "not h1"]).ok(), "h2\nh3\nh4");

    let job = api.start(
        "*",
        "case $DROVER_HOST in h3) seq 20000;; h4) echo odd; exit 2;; *) echo same;; esac",
        NONE,
    );
    api.wait(&job);
    let groups =
        |api: &Api| api.get(&format!("/jobs/{job}/outcomes")).ok()["groups"].as_array().unwrap().clone();
    let hosts = |groups: &[Value]| json!(groups.iter().map(|group| &group["hosts"]).collect::<Vec<_>>());
    let all = groups(api);
    assert_eq!(hosts(&all), json!([["h4"], ["h1", "h2"], ["h3"]]));
    assert_eq!(
        (&all[0]["exit_code"], &all[1]["stdout"], &all[1]["truncated"]),
        (&json!(2), &json!("same\n"), &json!(false))
    );
    let end: Vec<&str> = all[2]["stdout"].as_str().unwrap().lines().collect();
    assert!(all[2]["truncated"] == true && end[0].len() == 5 && end[end.len() - 1] == "20000");
    assert_eq!(hosts(&groups(&ada)), json!([["h4"], ["h1"]]));
    assert_eq!(api.list("/audit?action=output.read&actor=ada").len(), 1);
    assert!(fleet.cli(&["job", "outcomes", &job]).ok().contains("h1, h2  same"));

    // Which hosts said the same is something of what they said.
    let pinger = groups(&fleet.user("pinger", &[json!({"role": "viewer", "modules": ["ping"]})]));
    assert_eq!((hosts(&pinger), &pinger[1]["stdout"]), (json!([["h4"], ["h1", "h2", "h3"]]), &NONE));
    assert!(pinger[1]["readable"] == false && all[1]["readable"] == true);

    api.run("h2", "true", NONE);
    let total = |api: &Api, state: &str| -> u64 {
        api.get("/activity").ok()["hours"]
            .as_array()
            .unwrap()
            .iter()
            .map(|hour| hour[state].as_u64().unwrap())
            .sum()
    };
    assert_eq!(
        [total(api, "succeeded"), total(api, "failed"), total(&ada, "succeeded"), total(&ada, "failed")],
        [1, 1, 0, 1]
    );
    assert_eq!(fleet.cli(&["activity"]).ok().lines().count(), 25);

    api.post("/hosts/h1/revoke", json!({})).ok();
    let names = |query: &str| api.get(&format!("/host-index?{query}")).ok()["names"].clone();
    let brief = api.get("/host-index?brief=true").ok();
    assert_eq!((&brief["total"], &brief["revoked"], &brief["names"]), (&json!(4), &json!(1), &json!([])));
    assert_eq!(names("target=h*"), json!(["h1", "h2", "h3", "h4"]));
    assert_eq!(names("target=h*&runnable=true"), json!(["h2", "h3", "h4"]));
    assert_eq!(names("target=h1,h2&runnable=true"), json!(["h1", "h2"]));
}

#[test]
fn a_check_names_the_line_and_hints_come_only_when_asked_for() {
    let fleet = Fleet::of(1);
    let api = &fleet.api;
    let check = |text: &str| api.post("/queue-checks", json!({"text": text})).ok();
    assert_eq!(
        check("steps:\n  - {id: a, target: h1, run: x}\n  - {id: b, target: h1, run: x, needs: [c]}\n")["line"],
        3
    );
    assert_eq!(check("name: x\nstpes: []\n")["line"], 2);
    assert_eq!(check("steps: [{id: a, confirm: true}]")["spec"]["steps"][0]["id"], "a");

    let (mut plain, mut hinted) = (api.events("/events"), api.events("/events?hints=true"));
    fleet.user("ada", &[]);
    api.post("/crons", crons::cron(&fleet, "h1", "true", json!({"rule": "@yearly"}))).ok();
    api.get("/audit/checkpoint").ok();
    for name in ["one", "other"] {
        api.post(
            "/queues?wait=60",
            json!({"name": name, "steps": [{"id": "a", "target": "h1", "run": "true"}]}),
        )
        .ok();
    }
    assert_eq!(plain.nth(1).unwrap()["kind"], "queue");
    let kinds =
        column(&hinted.by_ref().take_while(|event| event["kind"] != "queue").collect::<Vec<_>>(), "kind");
    assert!(["config", "cron", "audit"].iter().all(|kind| kinds.contains(kind)), "{kinds}");
    assert_eq!(column(&api.list("/queues?name=one"), "name"), "one");

    let gate = json!({"id": "gate", "confirm": true, "needs": ["a"]});
    for (name, run) in [("early", "sleep 600"), ("due", "true")] {
        api.post("/queues", json!({"name": name, "steps": [{"id": "a", "target": "h1", "run": run}, gate]}))
            .ok();
    }
    eventually("one queue waits", || column(&api.list("/queues?waiting=true"), "name") == "due");
}

#[test]
fn lists_of_wide_work_show_each_caller_their_own_share() {
    let fleet = Fleet::of(20);
    let steps = json!([{"id": "all", "target": "*", "run": "test $DROVER_HOST != h12"}]);
    fleet.api.post("/queues?wait=60", json!({"steps": steps})).ok();
    // The queue's brief has the 16 hosts that enrolled first.
    let mut hosts = fleet.api.list("/hosts");
    hosts.sort_by_key(|host| host["id"].to_string());
    let last = hosts.iter().rev().find(|host| host["name"] != "h12").unwrap()["name"].as_str().unwrap();
    for (name, hosts, queues, counts) in [
        ("every", "h*", 1, json!({"succeeded": 19, "failed": 1})),
        ("most", &format!("not {last}"), 0, json!({"succeeded": 18, "failed": 1})),
        ("some", "h1*", 0, json!({"succeeded": 10, "failed": 1})),
        ("two", "h1,h2", 0, json!({"succeeded": 2})),
    ] {
        let user = fleet.user(name, &operator(hosts));
        assert_eq!(
            (user.list("/queues").len(), &user.list("/jobs")[0]["counts"]),
            (queues, &counts),
            "{name}"
        );
    }
    assert_eq!(fleet.api.list("/queues")[0]["state"], "failed");
}
