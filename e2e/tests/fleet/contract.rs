//! Walks every REST route and every GraphQL root field, as the scheduler itself lists them. A new one
//! fails here until it has an example, is denied to those without rights, and is audited.

use std::collections::{BTreeMap, BTreeSet};

use drover_e2e::*;
use serde_json::{Value, json};

use crate::*;

/// Anyone may call these.
const PUBLIC: [&str; 2] = ["signIn", "signInMethods"];
/// Any user may call these, on themselves. Their examples for a user with no grants aim at someone else.
const PERSONAL: [&str; 2] = ["me", "signOut"];
/// These change nothing, though they are POSTs or mutations.
const UNAUDITED: [&str; 2] = ["previewJob", "checkQueue"];
/// These change nothing, but take output or entries away.
const AUDITED_READS: [&str; 5] = ["executionOutput", "executionFile", "auditExport", "crontabs", "backup"];

struct Route {
    method: String,
    path: String,
    spec: Value,
}

fn routes(fleet: &Fleet) -> BTreeMap<String, Route> {
    let document = fleet.api.get("/openapi.json").ok();
    let paths = document["paths"].as_object().unwrap().iter();
    let operations = paths.flat_map(|(path, methods)| {
        methods.as_object().unwrap().iter().map(move |(method, spec)| (path, method, spec))
    });
    operations
        .map(|(path, method, spec)| {
            (
                spec["operationId"].as_str().unwrap().into(),
                Route { method: method.to_uppercase(), path: path.clone(), spec: spec.clone() },
            )
        })
        .collect()
}

/// Each root field, with `query`, `mutation` or `subscription`.
fn fields(fleet: &Fleet) -> BTreeMap<String, (&'static str, Value)> {
    let of = |kind: &'static str| {
        let root = fleet.api.graphql(&format!("{{ __schema {{ {kind}Type {{ fields {{ name type {{ name kind }} args {{ name type {{ name ofType {{ name }} }} }} }} }} }} }}"));
        root["data"]["__schema"][format!("{kind}Type")]["fields"]
            .as_array()
            .unwrap()
            .clone()
            .into_iter()
            .map(move |field| (field["name"].as_str().unwrap().to_owned(), (kind, field)))
    };
    ["query", "mutation", "subscription"].into_iter().flat_map(of).collect()
}

fn camel(name: &str) -> String {
    let name = name.to_lowercase();
    let words = name.split(['_', '-']).enumerate();
    words
        .map(|(at, word)| if at == 0 { word.into() } else { word[..1].to_uppercase() + &word[1..] })
        .collect()
}

/// Arguments with which the operation succeeds for the caller that is returned with them.
fn example(fleet: &Fleet, name: &str) -> (Api, Value) {
    let (api, unique) = (&fleet.api, format!("n{}", fastrand::u32(..)));
    let made = |path: &str, body: Value| api.post(path, body).ok()["id"].clone();
    let ended = || api.run("h1", "false", NONE)["job_id"].clone();
    let running = || api.start("h1", &fleet.here(&gate("never")), NONE);
    let spare_host = || {
        let _agent = Agent::start(&unique, fleet.path(&unique), &["--join", &fleet.join_token(NONE)], false);
        fleet.await_online(&unique, true);
    };
    let signed_in = || {
        api.post("/users", json!({"name": unique, "password": "password 1"})).ok();
        api.with_token(
            api.post("/sign-in", json!({"name": unique, "password": "password 1"})).ok()["token"]
                .as_str()
                .unwrap(),
        )
    };
    let hook = json!({"url": format!("{}/healthz", api.url), "events": ["host_offline"]});
    let waits =
        json!({"steps": [{"id": "ask", "confirm": true}, {"id": "a", "target": "h1", "module": "ping"}]});
    let cron = |target: &str| crons::cron(fleet, target, "true", json!({"rule": "@yearly"}));
    let draft = json!({"target": "h1", "module": "ping"});
    let saved =
        || api.send("PUT", &format!("/queue-definitions/{unique}"), waits.clone()).ok()["name"].clone();
    let published = || {
        modules::publish(
            fleet,
            &unique,
            "shell",
            "[tasker]\nrule = '@yearly'",
            &[("worker.sh", "true"), ("tasker.sh", "true")],
        );
        &unique
    };
    let secret = json!({"value": "a value", "hosts": "h1"});
    let arguments = match name {
        "releaseKeys" | "releases" | "versions" | "installer" | "backup" => json!({}),
        "addReleaseKey" => json!({"input": updates::replacement_key(fleet)}),
        "publishRelease" | "removeRelease" => {
            fleet.publish_script("agent", &unique, "true");
            let mut release = api.list("/releases").swap_remove(0);
            let wanted = if name == "removeRelease" { 3 } else { 5 };
            release.as_object_mut().unwrap().retain(|field, _| {
                ["component", "version", "platform", "digest", "signature"][..wanted].contains(&&**field)
            });
            if name == "removeRelease" { release } else { json!({"input": release}) }
        }
        "setDesiredVersion" | "removeDesiredVersion" => {
            fleet.publish_script("agent", &unique, "true");
            let input = json!({"version": unique, "target": "none-*"});
            api.send("PUT", "/desired-version", input.clone()).ok();
            if name == "setDesiredVersion" { json!({"input": input}) } else { json!({}) }
        }
        "startSchedulerRollout" | "cancelSchedulerRollout" => {
            // Every scheduler has this version, so none restarts.
            let input = json!({"version": api.list("/schedulers")[0]["version"]});
            fleet.publish_script("server", input["version"].as_str().unwrap(), "true");
            api.post("/scheduler-rollout", input.clone()).ok();
            if name == "startSchedulerRollout" { json!({"input": input}) } else { json!({}) }
        }
        "modules" | "secrets" | "hostConfigs" => json!({}),
        "publishModule" => {
            modules::write_module(fleet, &unique, "shell", "", &[("worker.sh", "true")]);
            let mut tar = std::process::Command::new("tar");
            assert!(
                tar.args(["czf", "../package", "."])
                    .current_dir(fleet.path(&unique))
                    .status()
                    .unwrap()
                    .success()
            );
            json!({"input": {"digest": fleet.cli(&["upload", "package"]).ok().trim()}})
        }
        "module" | "moduleVersions" | "records" => json!({"name": published()}),
        "activateModule" => json!({"name": published(), "input": {"version": "1"}}),
        "setTasker" => {
            modules::service_account(fleet, &unique, "h1");
            json!({"name": published(), "input": {"account": unique}})
        }
        "uploadFile" => json!({"input": {"base64": "YQ=="}}),
        "file" => json!({"digest": api.post("/files", json!("a file")).ok()["digest"]}),
        "executionFile" => {
            json!({"id": modules::call(api, "h1", "get", json!({"path": fleet.path("h1.log")}))["job_id"], "host": "h1"})
        }
        "setSecret" => json!({"name": unique, "input": secret}),
        "removeSecret" => {
            json!({"name": api.send("PUT", &format!("/secrets/{unique}"), secret).ok()["name"]})
        }
        "setHostConfig" => json!({"scope": "h1", "input": {"max_running": 50}}),
        "appliedConfig" => json!({"name": "h1"}),
        "queues" | "queueDefinitions" | "crons" => json!({}),
        "createQueue" => json!({"input": waits}),
        "queue" | "stopQueue" => json!({"id": made("/queues", waits)}),
        "resumeQueue" => {
            json!({"id": made(&format!("/queues/{}/stop?wait=60", made("/queues", waits).as_str().unwrap()), NONE)})
        }
        "confirmStep" => json!({"id": made("/queues", waits), "step": "ask"}),
        "approveQueue" => {
            let queue = made("/queues", json!({"steps": [{"id": "a", "target": "h2", "run": "true"}]}));
            return (approvals::person(fleet, &unique), json!({"id": queue}));
        }
        "createDraft" => json!({"input": draft}),
        "submitDraft" => json!({"id": made("/queue-drafts", draft)}),
        "saveQueue" => json!({"name": unique, "input": waits}),
        "queueDefinition" | "removeQueueDefinition" => json!({"name": saved()}),
        "createCron" => json!({"input": cron("h1")}),
        "cron" | "removeCron" | "runCron" | "cronRuns" | "cronHosts" => {
            json!({"id": made("/crons", cron("h1"))})
        }
        "updateCron" => json!({"id": made("/crons", cron("h1")), "input": {"paused": true}}),
        "approveCron" => {
            return (approvals::person(fleet, &unique), json!({"id": made("/crons", cron("h2"))}));
        }
        "cronPreview" => json!({"rule": "@daily"}),
        "crontabs" => json!({"name": "h1"}),
        "importCrons" => json!({"input": {"target": "h1", "text": "@daily true", "zone": "UTC"}}),
        "signInMethods" | "me" | "hosts" | "jobs" | "joinTokens" | "createJoinToken" | "users" | "groups"
        | "roles" | "grants" | "approvalRules" => json!({}),
        "audit" | "auditExport" | "auditKey" | "auditCheckpoint" | "verifyAudit" | "schedulers"
        | "events" | "settings" | "webhooks" => json!({}),
        "signIn" => {
            json!({"input": {"name": signed_in().get("/me").ok()["user"]["name"], "password": "password 1"}})
        }
        "signOut" => return (signed_in(), json!({})),
        "changePassword" => {
            return (
                signed_in(),
                json!({"input": {"current_password": "password 1", "new_password": "password 2"}}),
            );
        }
        "cluster" | "hostIndex" | "activity" => json!({}),
        "outcomes" => json!({"id": ended()}),
        "checkQueue" => json!({"input": {"text": "steps: []"}}),
        "updateScheduler" => json!({"id": api.list("/schedulers")[0]["id"], "input": {"draining": false}}),
        "host" => json!({"name": "h1"}),
        "updateHost" => json!({"name": "h1", "input": {"labels": {"a": "b"}}}),
        "revokeHost" | "removeHost" => (spare_host(), json!({"name": unique})).1,
        "acceptHost" => {
            Agent::start("h1", fleet.path(&unique), &["--join", &fleet.join_token(NONE)], false)
                .process
                .exit_code();
            json!({"name": "h1"})
        }
        "revokeJoinToken" => json!({"id": made("/join-tokens", NONE)}),
        "createJob" | "previewJob" => json!({"input": {"target": "h1", "module": "ping"}}),
        "job" | "executions" | "output" | "retryJob" => json!({"id": ended()}),
        "executionOutput" => json!({"id": ended(), "host": "h1", "stream": "stdout"}),
        "cancelJob" | "pauseJob" => json!({"id": running()}),
        "resumeJob" => json!({"id": made(&format!("/jobs/{}/pause", running()), NONE)}),
        "approveJob" | "rejectJob" => {
            return (approvals::person(fleet, &unique), json!({"id": api.start("h2", "true", NONE)}));
        }
        "setApprovalRule" => json!({"name": unique, "input": {"hosts": "none"}}),
        "removeApprovalRule" => {
            json!({"name": api.send("PUT", &format!("/approval-rules/{unique}"), json!({"hosts": "none"})).ok()["name"]})
        }
        "createUser" => json!({"input": {"name": unique}}),
        "updateUser" => {
            (made("/users", json!({"name": unique})), json!({"name": unique, "input": {"disabled": true}})).1
        }
        "removeUser" => (made("/users", json!({"name": unique})), json!({"name": unique})).1,
        "createToken" => json!({"input": {"user": "admin"}}),
        "tokens" => json!({"user": "admin"}),
        "revokeToken" => json!({"id": made("/tokens", NONE)}),
        "setRole" => json!({"name": unique, "input": {"permissions": ["view"]}}),
        "removeRole" => {
            json!({"name": api.send("PUT", &format!("/roles/{unique}"), json!({"permissions": []})).ok()["name"]})
        }
        "createGrant" => json!({"input": {"group": unique, "role": "viewer"}}),
        "removeGrant" => json!({"id": made("/grants", json!({"group": unique, "role": "viewer"}))}),
        "updateSettings" => json!({"input": {"job_retention_s": 86400}}),
        "createWebhook" => json!({"input": hook}),
        "removeWebhook" | "webhookDeliveries" => json!({"id": made("/webhooks", hook)}),
        _ => panic!("`{name}` has no example, so nothing tests that it is denied and audited"),
    };
    (api.clone(), arguments)
}

/// Returns `ok`, or the code of the refusal.
fn by_rest(api: &Api, route: &Route, arguments: &Value) -> String {
    let mut path = format!("{}?", route.path);
    for (name, value) in
        arguments.as_object().unwrap().iter().filter_map(|(name, value)| Some((name, value.as_str()?)))
    {
        path = if path.contains(&format!("{{{name}}}")) {
            path.replace(&format!("{{{name}}}"), value)
        } else {
            format!("{path}{name}={value}")
        };
    }
    let reply = match route.path.as_str() {
        "/events" => api.head_of_stream(&path),
        _ => api.send(&route.method, &path, arguments["input"].clone()),
    };
    if reply.status < 300 { "ok".into() } else { reply.json()["code"].as_str().unwrap().into() }
}

fn by_graphql(api: &Api, (kind, field): &(&str, Value), arguments: &Value) -> String {
    fn in_graphql(key: &str, value: &Value) -> Value {
        match value {
            Value::Object(fields) if key != "labels" => {
                fields.iter().map(|(key, value)| (camel(key), in_graphql(key, value))).collect()
            }
            Value::Array(items) => items.iter().map(|item| in_graphql(key, item)).collect(),
            Value::String(word) if ["stream", "permissions", "events", "component"].contains(&key) => {
                word.to_uppercase().into()
            }
            other => other.clone(),
        }
    }
    let variables = in_graphql("", arguments);
    let given = field["args"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|argument| variables.get(argument["name"].as_str().unwrap()).is_some());
    let (declared, passed): (String, String) = given
        .map(|argument| {
            let (name, type_name) = (
                argument["name"].as_str().unwrap(),
                argument["type"]["name"].as_str().or(argument["type"]["ofType"]["name"].as_str()).unwrap(),
            );
            (format!("${name}: {type_name}! "), format!("{name}: ${name} "))
        })
        .unzip();
    let [declared, passed] =
        [declared, passed].map(|list| if list.is_empty() { list } else { format!("({list})") });
    let selection = if field["type"]["kind"] == "SCALAR" { "" } else { "{ __typename }" };
    let request = json!({"query": format!("{kind} {declared} {{ {} {passed} {selection} }}", field["name"].as_str().unwrap()), "variables": variables});
    let answer = if *kind == "subscription" {
        api.first_over_socket(request)
    } else {
        api.post("//graphql", request).json()
    };
    let code = answer["errors"][0]["extensions"]["code"].as_str().or(answer["code"].as_str());
    assert!(code.is_some() || answer["data"].is_object(), "{answer}");
    code.unwrap_or("ok").to_lowercase()
}

#[test]
fn every_operation_is_denied_without_rights_and_audited_with_them() {
    walk(Fleet::of(2));
}

#[test]
fn so_is_every_operation_through_a_scheduler_that_does_not_lead() {
    walk(Fleet::start(Setup { hosts: 2, peers: 1, ..Setup::default() }));
}

fn walk(fleet: Fleet) {
    fleet.cli(&["approval-rule", "set", "second", "--hosts", "h2"]).ok();
    let (routes, fields) = (routes(&fleet), fields(&fleet));
    let (stranger, nobody) = (Api::new(&fleet.api.url), fleet.user("nobody", &[]));
    let viewer = fleet.user("viewer", &[json!({"role": "viewer"})]);
    let head = || fleet.api.get("/audit/checkpoint").ok()["seq"].clone();
    for name in routes.keys().chain(fields.keys()).collect::<BTreeSet<_>>() {
        for interface in ["rest", "graphql"] {
            let (route, (allowed, arguments)) = (&routes[name], example(&fleet, name));
            let call = |api: &Api| {
                if interface == "rest" {
                    by_rest(api, route, &arguments)
                } else {
                    by_graphql(api, &fields[name], &arguments)
                }
            };
            let (name, before, is_change) = (name.as_str(), head(), route.method != "GET");
            let mut expected = Vec::new();
            if !PUBLIC.contains(&name) {
                assert_eq!(call(&stranger), "unauthenticated", "{name} by {interface}");
            }
            if !PUBLIC.contains(&name) && !PERSONAL.contains(&name) {
                for user in [&nobody].into_iter().chain(is_change.then_some(&viewer)) {
                    assert_eq!(
                        call(user),
                        if name == "revokeToken" { "not_found" } else { "forbidden" },
                        "{name} by {interface}"
                    );
                    expected.push("refused");
                }
            }
            assert_eq!(call(&allowed), "ok", "{name} by {interface}");
            expected.extend(
                (is_change && !UNAUDITED.contains(&name) || AUDITED_READS.contains(&name)).then_some("ok"),
            );
            let mut entries = fleet.api.list(&format!(
                "/audit?after_seq={before}&action={}",
                route.spec["x-audit-action"].as_str().unwrap()
            ));
            entries.retain(|entry| entry["interface"] == interface);
            assert_eq!(column(&entries, "outcome"), expected.join(" "), "{name} by {interface}");
        }
    }
}

#[test]
fn rest_and_graphql_offer_the_same() {
    let fleet = Fleet::of(0);
    let names = |items: &Value| -> BTreeSet<String> {
        items.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap().into()).collect()
    };
    let rest: BTreeMap<_, _> = routes(&fleet)
        .into_iter()
        .map(|(name, Route { method, spec, .. })| {
            let parameters = names(&spec["parameters"])
                .into_iter()
                .map(|name| camel(&name.replace("limit", "first").replace("cursor", "after")));
            (
                name,
                (
                    method != "GET",
                    parameters
                        .chain(spec.get("requestBody").map(|_| "input".into()))
                        .collect::<BTreeSet<_>>(),
                ),
            )
        })
        .collect();
    let graphql: BTreeMap<_, _> = fields(&fleet)
        .into_iter()
        .map(|(name, (kind, field))| (name, (kind == "mutation", names(&field["args"]))))
        .collect();
    assert_eq!(rest, graphql);

    let types = fleet.api.graphql("{ __schema { types { name fields { name } inputFields { name } } } }")["data"]["__schema"]["types"].clone();
    for (name, schema) in fleet.api.get("/openapi.json").ok()["components"]["schemas"].as_object().unwrap() {
        // GraphQL has no maps, so a queue's `params` are JSON there.
        let Some(properties) = schema["properties"]
            .as_object()
            .filter(|_| !name.ends_with("Page") && name != "Problem" && name != "ParamSpec")
        else {
            continue;
        };
        let twin = types
            .as_array()
            .unwrap()
            .iter()
            .find(|twin| twin["name"] == *name || twin["name"] == format!("{name}Input"))
            .expect(name);
        let offered = names(if twin["fields"].is_array() { &twin["fields"] } else { &twin["inputFields"] });
        assert!(properties.keys().all(|property| offered.contains(&camel(property))), "{name}");
    }
}

#[test]
fn the_committed_contracts_are_current() {
    let fleet = Fleet::of(0);
    for (kind, committed) in [
        ("openapi", include_str!("../../../schema/openapi.json")),
        ("graphql", include_str!("../../../schema/schema.graphql")),
    ] {
        assert!(
            fleet.cli(&["schema", kind]).stdout == committed,
            "the {kind} contract has changed; run `cargo xtask schema`"
        );
    }
}
