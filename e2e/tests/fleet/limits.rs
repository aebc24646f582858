//! Input far past each kind of limit, sent to a scheduler and an agent that have less memory than it would take.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use drover_e2e::*;
use serde_json::json;

use crate::modules::write_module;
use crate::*;

/// On private writable memory, which counts the stacks of threads too.
const CAP: &str = "--data=402653184";

fn capped() -> Fleet {
    let mut fleet = Fleet::of(1);
    fleet.scheduler.respawn_within(CAP);
    fleet.api = fleet.api.with_token(&fleet.token);
    fleet.await_ready();
    fleet.await_online("h1", true);
    for pid in [fleet.agents[0].process.pid(), fleet.agents[0].keeper().unwrap()] {
        Fleet::finish(Command::new("prlimit").args([CAP, &format!("--pid={pid}")]), "").ok();
    }
    fleet
}

/// Sends a gibibyte in chunks, or as much of it as is taken, and returns how many mebibytes that was.
fn endless_body(fleet: &Fleet, path: &str) -> usize {
    let mut stream = TcpStream::connect(fleet.api.url.replace("http://", "")).unwrap();
    let head = format!("Host: x\r\nAuthorization: Bearer {}\r\nContent-Type: application/json", fleet.token);
    write!(stream, "POST {path} HTTP/1.1\r\n{head}\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    let (chunk, mut reading) =
        (format!("100000\r\n{}\r\n", " ".repeat(1 << 20)), stream.try_clone().unwrap());
    let answer = std::thread::spawn(move || {
        let mut status = [0; 12];
        reading.read_exact(&mut status).map(|()| assert_eq!(&status, b"HTTP/1.1 413")).ok();
    });
    let sent =
        (0..1024).take_while(|_| !answer.is_finished() && stream.write_all(chunk.as_bytes()).is_ok()).count();
    drop(stream.shutdown(std::net::Shutdown::Both));
    answer.join().unwrap();
    sent
}

#[test]
fn input_far_past_a_limit_is_refused_within_a_memory_cap() {
    let fleet = capped();
    let api = &fleet.api;
    for path in ["/api/v1/jobs", "/api/v1/sign-in", "/graphql"] {
        assert!(endless_body(&fleet, path) < 512, "{path}");
    }
    for (target, cause) in [
        ("h1,".repeat(1 << 20) + "h1", "longer than"),
        ("(".repeat(500_000) + "h1", "nest"),
        ("not ".repeat(200_000) + "h1", "nest"),
        ("h*,".repeat(100_000) + "h1", "patterns"),
    ] {
        api.post("/jobs", Api::shell(&target, "true", NONE)).refused(400, cause);
    }
    let steps: Vec<_> =
        (0..60_000).map(|at| json!({"id": format!("s{at}"), "target": "h1", "run": "x"})).collect();
    api.post("/queues", json!({"steps": steps})).refused(413, "20000");
    let level = |at: usize| format!("  a{at}: &a{at} [{}]\n", format!("*a{},", at - 1).repeat(9));
    let aliases = format!("params:\n  a0: &a0 [x]\n{}steps: []", (1..12).map(level).collect::<String>());
    let large = format!(
        "steps:\n- &s {{id: a, target: h1, run: {}}}\n{}",
        "x".repeat(90_000),
        "- *s\n".repeat(19_000)
    );
    for text in [aliases, large, format!("steps: {}", "[".repeat(1 << 20))] {
        api.try_send("POST", "/queues", &text).unwrap().refused(400, "");
    }
    let nested = format!("{{ {} }}", "me { ".repeat(500_000));
    assert!(api.post("//graphql", json!({"query": nested})).text().contains("nest"));

    let frame = format!(
        "import socket, ssl\ntls = ssl.create_default_context(cafile='scheduler/ca.pem')\n\
         link = tls.wrap_socket(socket.create_connection(('127.0.0.1', {})), server_hostname='localhost')\n\
         link.sendall(b'\\x7f\\xff\\xff\\xff')\nprint(len(link.recv(1)))",
        fleet.scheduler.address.replace("127.0.0.1:", "")
    );
    let closed =
        Fleet::finish(Command::new(tool("PYTHON")).args(["-c", &frame]).current_dir(fleet.path("")), "");
    assert_eq!(closed.ok(), "0", "a frame of two gibibytes closes its link");

    write_module(&fleet, "huge", "shell", "", &[("worker.sh", "true")]);
    std::fs::File::create(fleet.path("huge/zeros")).unwrap().set_len(512 << 20).unwrap();
    Fleet::finish(Command::new("tar").args(["czf", "../package", "."]).current_dir(fleet.path("huge")), "")
        .ok();
    api.post("/modules", json!({"digest": fleet.cli(&["upload", "package"]).ok()}))
        .refused(413, "holds at most");

    let flood = api.run("h1", "head -c 600000000 /dev/zero", NONE);
    assert_eq!((&flood["stdout_bytes"], &flood["truncated"]), (&json!(600_000_000), &json!(true)));
    let wrong = json!({"name": "admin", "password": "not the password"});
    assert!((0..20).any(|_| api.post("/sign-in", wrong.clone()).status == 429));
    assert_eq!(api.run("h1", "echo alive", NONE)["stdout"], "alive\n");
    assert!(!fleet.scheduler.log().contains("is offline"));
}
