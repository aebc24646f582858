//! Signing in, tokens, and getting back in.

use drover_e2e::*;
use serde_json::json;

use crate::*;

#[test]
fn a_cookie_session_needs_the_csrf_header_to_change_anything() {
    let fleet = Fleet::of(0);
    let stranger = Api::new(&fleet.api.url);
    let log = fleet.scheduler.log();
    let link =
        json!({"code": log.split("/sign-in#").nth(1).unwrap().lines().next().unwrap(), "cookie": true});
    stranger.with_token(link["code"].as_str().unwrap()).get("/me").refused(401, "not known");
    stranger.post("/sign-in", link.clone()).refused(403, "X-Drover-CSRF");
    let page = stranger.with_header("x-drover-csrf", "1");
    let reply = page.post("/sign-in", link.clone());
    let cookie = reply.headers["set-cookie"].to_str().unwrap();
    assert!(
        cookie.contains("HttpOnly") && cookie.contains("SameSite=Strict") && reply.ok()["token"].is_null()
    );
    page.post("/sign-in", link).refused(401, "has been used");

    let [forged, page] =
        [stranger, page].map(|api| api.with_header("cookie", cookie.split(';').next().unwrap()));
    forged.post("/join-tokens", NONE).refused(403, "X-Drover-CSRF");
    forged
        .post("//graphql", json!({"query": "mutation { createJoinToken { id } }"}))
        .refused(403, "X-Drover-CSRF");
    page.post("/join-tokens", NONE).ok();
    page.post("/sign-out", NONE).ok();
    page.get("/me").refused(401, "revoked");
}

#[test]
fn guessing_is_cut_off_and_counted_in_one_entry() {
    let fleet = Fleet::start(Setup { flags: vec!["--behind-proxy".into()], ..Setup::default() });
    fleet.api.post("/users", json!({"name": "ann", "password": "correct horse"})).ok();
    let from = |address: &str, name: &str, password: &str| {
        Api::new(&fleet.api.url)
            .with_header("x-forwarded-for", &format!("192.0.2.9, {address}"))
            .post("/sign-in", json!({"name": name, "password": password}))
    };
    (0..10).for_each(|_| from("192.0.2.1", "ann", "wrong horse").refused(401, "is wrong"));
    from("192.0.2.1", "ann", "correct horse").refused(429, "too many");
    from("192.0.2.1", "typed-my-password-here", "x").refused(401, "is wrong");
    let session =
        fleet.api.with_token(from("192.0.2.2", "Ann", "correct horse").ok()["token"].as_str().unwrap());
    (0..50).for_each(|_| fleet.api.with_token("drv_guess").get("/hosts").refused(401, "not known"));

    let refusals = fleet.api.list("/audit?actor=@anonymous&after_seq=0");
    assert_eq!(column(&refusals, "action"), "request.authenticate session.sign_in");
    assert_eq!([&refusals[0]["details"]["count"], &refusals[1]["details"]["count"]], [50, 12]);
    assert_eq!(column(&fleet.api.list("/audit?actor=ann"), "address"), "192.0.2.2");

    session
        .post("/me/password", json!({"current_password": "wrong horse", "new_password": "battery staple"}))
        .refused(403, "wrong");
    fleet.api.send("PATCH", "/users/ann", json!({"password": "battery staple"})).ok();
    session.get("/me").refused(401, "revoked");
    let export = fleet.api.get("/audit/export").text();
    assert!(["horse", "staple", "typed-my", "argon2"].iter().all(|secret| !export.contains(secret)));
}

#[test]
fn a_token_expires_narrows_and_is_revoked() {
    let fleet = Fleet::of(2);
    let brief = fleet.api.with_token(&fleet.cli(&["token", "create", "--ttl", "3s"]).ok());
    let child = brief.post("/tokens", json!({"ttl_s": 9999})).ok();
    assert_eq!(child["expires_at"], brief.get("/me").ok()["token"]["expires_at"]);
    eventually("it expires", || brief.get("/me").text().contains("expired"));

    let narrow =
        fleet.api.with_token(&fleet.cli(&["token", "create", "--hosts", "h1", "--modules", "ping"]).ok());
    assert_eq!(
        narrow.post("/jobs?wait=60", json!({"target": "*", "module": "ping"})).ok()["counts"],
        json!({"succeeded": 1})
    );
    narrow.post("/jobs", Api::shell("h1", "true", NONE)).refused(403, "may not run");
    narrow.post("/tokens", NONE).refused(403, "narrowed");
    narrow.post("/users", json!({"name": "mole"})).refused(403, "manage_access");

    let mut events = narrow.events("/events");
    assert_eq!(events.next().unwrap()["kind"], "resync");
    fleet.cli(&["token", "revoke", id(&narrow.get("/me").ok()["token"])]).ok();
    narrow.get("/hosts").refused(401, "revoked");
    assert_eq!(events.map(|event| event["status"].clone()).collect::<Vec<_>>(), [401]);
}

#[test]
fn the_last_admin_stays_when_another_process_has_just_changed_the_directory() {
    let fleet = Fleet::start(Setup { on_postgres: true, ..Setup::default() });
    for _ in 0..3 {
        fleet.postgres.as_ref().unwrap().execute("UPDATE directory SET version = version + 1");
        fleet.api.send("DELETE", "/users/admin", NONE).refused(409, "nobody who can manage");
    }
}

#[test]
fn the_last_admin_stays_and_a_locked_out_one_recovers_from_the_shell() {
    let fleet = Fleet::of(0);
    fleet.api.send("DELETE", "/users/admin", NONE).refused(409, "nobody who can manage");
    fleet.api.send("PATCH", "/users/admin", json!({"disabled": true})).refused(409, "nobody who can manage");
    fleet.api.send("DELETE", &format!("/tokens/{}", id(&fleet.api.get("/me").ok()["token"])), NONE).ok();
    fleet.api.get("/me").refused(401, "revoked");

    let admin = fleet.api.with_token(&fleet.cli(&["recover", "--data", "scheduler"]).ok());
    eventually("the scheduler knows the token", || admin.get("/me").status == 200);
    assert_eq!(column(&admin.list("/audit?action=console.recover"), "interface"), "console");
    assert_eq!(admin.post("/audit/verify", NONE).ok()["ok"], true);
}

#[test]
fn recovery_makes_a_whole_admin_of_a_limited_one() {
    let fleet = Fleet::of(0);
    for limit in ["queues", "secrets"] {
        fleet
            .user(limit, &[json!({"role": "admin", limit: ["one"]})])
            .post("/users", json!({"name": "x"}))
            .refused(403, "manage_access");
        let token = fleet.cli(&["recover", "--data", "scheduler", "--user", limit]).ok();
        eventually("they can manage access", || {
            fleet.api.with_token(&token).post("/users", json!({"name": format!("by-{limit}")})).status < 300
        });
    }
}
