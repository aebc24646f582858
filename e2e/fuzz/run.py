"""Fuzzes REST and GraphQL with schemathesis. Any arguments are passed on to it, such as `--seed 2`."""

import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from typing import Any

HERE = Path(__file__).resolve().parent
# Only limits how long a failure takes to show.
PATIENCE_S = 90
# Neither the user's own Drover settings nor a proxy may steer a request elsewhere.
ENV = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith("DROVER_") and not name.lower().endswith("_proxy")
}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Api:
    url: str
    token: str

    def call(self, path: str, body: object = None) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        with HTTP.open(urllib.request.Request(f"{self.url}/api/v1{path}", data, headers)) as response:
            return dict(json.load(response))

    def any_host_online(self) -> bool:
        return any(host["online"] for host in self.call("/hosts")["items"])


class Sink(BaseHTTPRequestHandler):
    """Where every webhook points."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def eventually(what: str, is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not is_so():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting until {what}")
        time.sleep(0.05)


def free_port() -> int:
    """From below the range that the kernel gives to outgoing connections."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", random.randrange(10_000, 32_000)))
            except OSError:
                continue
            return int(probe.getsockname()[1])


@contextmanager
def running(command: list[str | Path], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as file:
        process = subprocess.Popen(command, env=ENV, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def kill_keeper(data: Path) -> None:
    """A keeper outlives its agent by design. It is the process that listens in the agent's folder."""
    with socket.socket(socket.AF_UNIX) as link:
        if link.connect_ex(str(data / "keeper.sock")) == 0:
            pid, _, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            os.kill(pid, signal.SIGKILL)


def add_offline_host(api: Api, binaries: Path, folder: Path, name: str) -> None:
    """Leaves a host and a job to fuzz against, but no agent that could run a generated command."""
    data, token = folder / name, api.call("/join-tokens", {})["token"]
    try:
        with running(
            [binaries / "drover-agent", "--name", name, "--join", token, "--data", data], folder / "log"
        ):
            eventually(f"{name} is online", api.any_host_online)
            job = {"target": name, "module": "shell", "params": {"command": "true"}}
            if (state := api.call(f"/jobs?wait={PATIENCE_S}", job)["state"]) != "succeeded":
                sys.exit(f"the job on {name} is {state}")
    finally:
        kill_keeper(data)
    eventually(f"{name} is offline", lambda: not api.any_host_online())


def make_spares(api: Api) -> dict[str, str]:
    me = api.call("/me")
    api.call("/users", {"name": "spare"})
    return {
        "admin": "spare",
        "web-1": "spare",
        me["token"]["id"].lower(): api.call("/tokens", {"user": "spare"})["id"],
        me["grants"][0]["id"].lower(): api.call("/grants", {"user": "spare", "role": "viewer"})["id"],
    }


def fuzz(binaries: Path, folder: Path, path: str, sink: str) -> bool:
    """Each API gets its own scheduler, so that a failure in one does not depend on the other."""
    address, data, log = f"127.0.0.1:{free_port()}", folder / "server", folder / "log"
    flags = ["--listen", address, "--thrift-listen", "127.0.0.1:0", "--data", str(data)]
    with running([binaries / "drover", "server", *flags], log) as server:
        eventually(
            "the scheduler starts", lambda: server.poll() is not None or "/sign-in#" in log.read_text()
        )
        if server.poll() is not None:
            sys.exit(log.read_text())
        api = Api(f"http://{address}", (data / "admin.token").read_text().strip())
        for name in ["web-1", "spare"]:
            add_offline_host(api, binaries, folder, name)
        ended_job = api.call("/jobs?host=web-1")["items"][0]
        open_job = api.call("/jobs", {"target": "web-1", "module": "ping", "deliver_within_s": 600})
        config, template = folder / "schemathesis.toml", Template((HERE / "schemathesis.toml").read_text())
        config.write_text(template.substitute(ended_job=ended_job["id"], open_job=open_job["id"]))
        env = ENV | {
            "SCHEMATHESIS_HOOKS": str(HERE / "hooks.py"),
            "FUZZ_URL": api.url,
            "FUZZ_TOKEN": api.token,
            "FUZZ_SINK": sink,
            "FUZZ_JOBS": f"{ended_job['id']} {open_job['id']}",
            "FUZZ_SPARES": json.dumps(make_spares(api)),
        }
        tool = [sys.executable, "-m", "schemathesis.cli", "--config-file", str(config)]
        arguments = ["run", api.url + path, "--header", f"Authorization: Bearer {api.token}", *sys.argv[1:]]
        passed = subprocess.run(tool + arguments, env=env, cwd=folder, check=False).returncode == 0
        if "panicked" in log.read_text(errors="replace"):
            sys.exit(log.read_text(errors="replace"))
        # Only an admin may ask. Had the fuzzer locked itself out, it would have passed on refusals alone.
        if any(hook["origin"] != sink for hook in api.call("/webhooks?limit=1000")["items"]):
            sys.exit("a webhook does not point to the sink")
        return passed


def main() -> int:
    if not os.environ.get("DROVER_BIN"):
        sys.exit("Set DROVER_BIN to the folder that holds drover and drover-agent.")
    binaries, outcomes = Path(os.environ["DROVER_BIN"]).resolve(), []
    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        for path in ["/api/v1/openapi.json", "/graphql"]:
            with tempfile.TemporaryDirectory(prefix="drover-fuzz-") as folder:
                outcomes.append(fuzz(binaries, Path(folder), path, f"http://127.0.0.1:{sink.server_port}"))
        sink.shutdown()
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
