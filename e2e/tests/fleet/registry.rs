//! The tree in ZooKeeper, as another client sees it.

use drover_e2e::*;
use serde_json::{Value, json};

use crate::outside_clients::run_python;
use crate::*;

#[test]
fn kazoo_sees_the_tree_and_can_change_none_of_it() {
    let zookeeper = ZooKeeper::running();
    let servers = format!("{}/teams/ops", zookeeper.servers());
    let flags = vec![format!("--zookeeper={servers}")];
    let mut fleet =
        Fleet::start(Setup { hosts: 3, peers: 2, flags, zookeeper: Some(zookeeper), ..Setup::default() });
    modules::publish(&fleet, "m", "shell", "", &[("worker.sh", "true")]);
    fleet
        .api
        .send(
            "PUT",
            "/host-configs/h1",
            json!({"max_running": 7, "variables": {"COLOUR": "not in the tree"}}),
        )
        .ok();
    fleet.await_registered();
    let credential = |name: &str| {
        let identity: Value =
            serde_json::from_slice(&std::fs::read(fleet.path(name).join("identity.json")).unwrap()).unwrap();
        identity["cluster"]["registry"]["credential"].as_str().unwrap().to_owned()
    };
    let (own, revoked) = (credential("h1"), credential("h3"));
    fleet.api.post("/hosts/h3/revoke", NONE).ok();
    run_python(&fleet, "zookeeper_client.py", &[("SERVERS", &servers), ("H1", &own), ("H3", &revoked)]);

    // Its node outlives a killed agent by the session's timeout.
    fleet.agents[1].process.kill();
    eventually("the two disagree", || column(&fleet.api.list("/hosts?mismatched=true"), "name") == "h2");
    assert!(fleet.cli(&["hosts", "--mismatched"]).ok().contains("ZooKeeper has it as online"));
    eventually("the cluster counts it", || fleet.api.get("/cluster").ok()["mismatched_hosts"] == 1);
    eventually("they agree again", || fleet.host("h2")["registered"] == false);

    // An agent that remembers no scheduler that is alive finds one there.
    let file = fleet.path("h2/identity.json");
    let mut identity: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    (identity["enrolment"]["scheduler"], identity["cluster"]["schedulers"]) =
        (json!(format!("127.0.0.1:{}", free_port())), json!([]));
    std::fs::write(file, identity.to_string()).unwrap();
    fleet.agents[1].restart();
    fleet.await_online("h2", true);
}

#[test]
fn zookeeper_is_spoken_to_over_mutual_tls() {
    let (mut zookeeper, port) = (ZooKeeper::of(1), free_port());
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let node = &mut zookeeper.nodes[0];
    let [keys, trusted, ca] = ["keys.pem", "trusted.pem", "ca.pem"].map(|name| node.path(name));
    std::fs::write(&keys, made.signing_key.serialize_pem() + &made.cert.pem()).unwrap();
    std::fs::write(&ca, format!("\u{feff}{}", made.cert.pem().replace('\n', "\r\n"))).unwrap();
    node.settings += &format!(
        "secureClientPort={port}\nsecureClientPortAddress=127.0.0.1\nserverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory\n\
        ssl.clientAuth=need\nssl.hostnameVerification=false\nssl.keyStore.location={}\nssl.trustStore.location={}\n",
        keys.display(),
        trusted.display()
    );
    let flags = vec![format!("--zookeeper=127.0.0.1:{port}"), format!("--zookeeper-ca={}", ca.display())];
    let mut fleet =
        Fleet::start(Setup { hosts: 1, peers: 1, flags, zookeeper: Some(zookeeper), ..Setup::default() });
    std::fs::copy(fleet.data().join("ca.pem"), trusted).unwrap();
    fleet.zookeeper().resume();
    fleet.await_registered();

    // A server that the file does not vouch for is not used.
    std::fs::write(&ca, rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap().cert.pem())
        .unwrap();
    fleet.restart();
    eventually("it says so", || fleet.api.get("/cluster").ok()["zookeeper"]["ok"] == false);
}
