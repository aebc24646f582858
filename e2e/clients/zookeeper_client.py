"""Reads Drover's tree with kazoo, and tries to change it. h1 and h2 are online, and h3 has been revoked."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

import rest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError
from kazoo.security import OPEN_ACL_UNSAFE


def connect(credential: str | None) -> KazooClient:
    client = KazooClient(os.environ["SERVERS"], auth_data=[("digest", credential)] if credential else None)
    client.start(timeout=60)
    return client


def read(client: KazooClient, path: str) -> dict[str, Any]:
    return json.loads(client.get(path)[0])


def eventually(is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def refused(call: Callable[..., object], *arguments: object) -> None:
    try:
        call(*arguments)
    except NoAuthError:
        return
    raise AssertionError(f"{call.__name__}{arguments} was allowed")


def walk(client: KazooClient, path: str) -> list[str]:
    children = [] if path.endswith("/config") else client.get_children(path)
    return [path] + [below for child in children for below in walk(client, f"{path}/{child}")]


stranger, h1, h3 = connect(None), connect(os.environ["H1"]), connect(os.environ["H3"])
eventually(lambda: sorted(stranger.get_children("/drover/agents")) == ["h1", "h2"])
eventually(lambda: stranger.get_children("/drover/modules") == ["m"])
eventually(lambda: read(h1, "/drover/agents/h1/config")["settings"]["max_running"] == 7)
assert sorted(stranger.get_children("/drover")) == ["agents", "election", "modules", "schedulers"]

schedulers = rest.get("/schedulers")["items"]
assert sorted(stranger.get_children("/drover/schedulers")) == sorted(one["id"] for one in schedulers)
for scheduler in schedulers:
    node = read(stranger, f"/drover/schedulers/{scheduler['id']}")
    assert node == {key: scheduler[key] for key in ["address", "url", "version", "runtimes"]}, node
line = sorted(stranger.get_children("/drover/election"), key=lambda name: name[-10:])
assert len(line) == 3 and line[0].startswith(rest.get("/cluster")["leader_id"]), line
assert read(stranger, "/drover/modules/m") == {"version": "1", "sha256": rest.get("/modules/m")["active"]["digest"]}
config = read(h1, "/drover/agents/h1/config")
assert (config["version"], config["settings"]["variables"]) == (1, ["COLOUR"]), config
for path in [f"/drover/schedulers/{schedulers[0]['id']}", f"/drover/election/{line[0]}", "/drover/agents/h1/online"]:
    assert stranger.exists(path).ephemeralOwner != 0

for path in walk(stranger, "/drover"):
    for client in [stranger, h3] if path.startswith("/drover/agents/h1") else [stranger, h3, h1]:
        refused(client.set, path, b"x")
        refused(client.set_acls, path, OPEN_ACL_UNSAFE)
        refused(client.create, f"{path}/x")
        refused(client.delete, path)
        if path.endswith("/config"):
            refused(client.get, path)
refused(h1.set, "/drover/agents/h1/config", b"x")
refused(h1.delete, "/drover/agents/h1/config")
refused(h3.create, "/drover/agents/h3")

# A host that makes a node of its own loses the right to.
h1.create("/drover/agents/h1/other")
eventually(lambda: stranger.exists("/drover/agents/h1/other") is None)
refused(h1.create, "/drover/agents/h1/other")
