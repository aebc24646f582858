//! Connections that never say who they are.

use std::io::{ErrorKind, Write};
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

#[test]
fn unfinished_https_handshakes_give_way_to_a_newcomer() {
    let mut fleet = Fleet::of(0);
    fleet
        .scheduler
        .flags
        .iter_mut()
        .for_each(|flag| *flag = flag.replace("--listen=127.0.0.1", "--listen=0.0.0.0"));
    fleet.scheduler.respawn_within(&format!("--nofile={OPEN_FILES}"));
    let whoami = || {
        let mut drover = fleet.drover(&["whoami"]);
        drover
            .env("DROVER_URL", fleet.api.url.replace("http:", "https:"))
            .env("DROVER_CA", "scheduler/ca.pem");
        Fleet::finish(&mut drover, "")
    };
    eventually("it serves HTTPS", || whoami().code == 0);

    let connect = |_| {
        let mut stream = TcpStream::connect(fleet.api.url.replace("http://", "")).unwrap();
        let _ = stream.write_all(b"\x16\x03\x01\x02\x00");
        stream.set_nonblocking(true).map(|()| stream).unwrap()
    };
    let held: Vec<TcpStream> = (0..OPEN_FILES + OPEN_FILES / 2).map(connect).collect();
    assert!(whoami().ok().starts_with("admin"));
    // Each waits for a byte until it is cut. The newcomer did not have to outlast them.
    let is_open =
        |stream: &TcpStream| stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    let open = || held.iter().filter(|stream| is_open(stream)).count();
    eventually("most have been cut", || open() <= OPEN_FILES / 8);
    assert!(open() > 0 && !is_open(&held[0]));
    assert!(!fleet.scheduler.log().contains("Too many open files"));
}
