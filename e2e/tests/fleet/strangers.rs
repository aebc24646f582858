//! Connections that never say who they are.

use std::io::Write;
use std::net::TcpStream;

use drover_e2e::*;
use serde_json::json;

use crate::*;

const OPEN_FILES: usize = 512;

#[test]
fn more_idle_and_slow_connections_than_there_are_files_starve_nobody() {
    let mut fleet = Fleet::of(1);
    fleet.scheduler.respawn_within(&format!("--nofile={OPEN_FILES}"));
    fleet.api = fleet.api.with_token(&fleet.token);
    fleet.await_ready();
    fleet.await_online("h1", true);
    let mut events = fleet.api.events("/events?kind=job");

    let (http, thrift) = (fleet.api.url.replace("http://", ""), fleet.scheduler.address.clone());
    // No byte; half of a TLS record; and one request, which earns the longer timeout, and half of the next.
    let openings = [
        (&thrift, ""),
        (&thrift, "\x16\x03\x01\x02\x00"),
        (&http, "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET /he"),
    ];
    let connect = |(address, opening): &(&String, &str)| {
        let mut stream = TcpStream::connect(address).unwrap();
        let _ = stream.write_all(opening.as_bytes());
        stream
    };
    let _held: Vec<TcpStream> =
        openings.iter().cycle().take(OPEN_FILES + OPEN_FILES / 2).map(connect).collect();

    fleet.add(&["late"], &[]);
    let newcomer = fleet.api.with_token(&fleet.token);
    assert_eq!(newcomer.wait(&newcomer.start("*", "true", NONE))["counts"], json!({"succeeded": 2}));
    assert!(events.any(|event| event["state"] == "succeeded"), "a stream that was open stays open");
    let log = fleet.scheduler.log();
    assert!(!log.contains("Too many open files") && !log.contains("is offline"), "{log}");
}
