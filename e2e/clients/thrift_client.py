"""Drives every public Thrift method with Apache's client, generated from the contract into this folder."""

import json
import os
import ssl
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import rest
from drover import AuthService, InterfaceService, SchedulerService
from drover.ttypes import instruct, reinstruct
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.protocol.TMultiplexedProtocol import TMultiplexedProtocol
from thrift.Thrift import TApplicationException
from thrift.transport.TSSLSocket import TSSLSocket
from thrift.transport.TTransport import TFramedTransport

SERVICES = {"auth": AuthService, "interface": InterfaceService, "scheduler": SchedulerService}
RAN = Path("ran").resolve()


def shell(command: str) -> str:
    return json.dumps({"command": command})


class Thrift(unittest.TestCase):
    def connect(self, token: str | None = os.environ["TOKEN"], multiplexed: bool = False) -> SimpleNamespace:
        host, port = os.environ["ADDRESS"].split(":")
        context = ssl.create_default_context(cafile="scheduler/ca.pem")
        transport = TFramedTransport(TSSLSocket(host, int(port), ssl_context=context, server_hostname=host))
        transport.open()
        self.addCleanup(transport.close)
        protocol, clients = TBinaryProtocol(transport), SimpleNamespace()
        for name, service in SERVICES.items():
            own = TMultiplexedProtocol(protocol, service.__name__.split(".")[-1]) if multiplexed else protocol
            setattr(clients, name, service.Client(own))
        if token:
            clients.auth.login(token)
        return clients

    def refused(self, cause: str, call: Callable[..., object], *arguments: object) -> None:
        with self.assertRaisesRegex(TApplicationException, cause):
            call(*arguments)

    def ended(self, queue_id: str) -> dict[str, Any]:
        return rest.get(f"/queues/{queue_id}", wait=60)

    def setUp(self) -> None:
        RAN.write_text("")

    def test_a_command_runs_once_for_its_id(self) -> None:
        work = instruct(
            "shell", "once", {"command": f"echo $DROVER_HOST 你好 | tee -a {RAN}", "pad": "x" * 50_000}
        )
        first, again = (
            json.loads(self.connect(multiplexed=m).scheduler.instructionTransit("h*", work)) for m in [0, 1]
        )
        self.assertEqual(
            (first["state"], first["executions"]["items"][1]["stdout"]), ("succeeded", "h2 你好\n")
        )
        self.assertEqual((again["id"], len(RAN.read_text().splitlines())), (first["id"], 2))

    def test_a_quiet_connection_stays_open_and_hears_nothing_unasked(self) -> None:
        client = self.connect()
        job = client.scheduler.instructionTransit("h1", instruct("shell", None, {"command": "sleep 13"}))
        self.assertEqual(json.loads(job)["state"], "succeeded")

    def test_a_missing_empty_or_unmatched_target_is_refused(self) -> None:
        client = self.connect()
        for target in [None, "", "db-*"]:
            self.refused("target", client.scheduler.instructionTransit, target, instruct("ping"))
            self.refused("target", client.interface.createQueue, target, "ping", None, None)
            self.refused("target", client.interface.createCron, target, "scheduler", "ping", "", "@daily")
            self.refused("target", client.interface.getCron, target)
        self.refused("JSON object", client.interface.createQueue, "h1", "shell", "{", "")
        self.refused("no step", client.interface.createQueue, "h1", "ping", "", "nothing")

    def test_joined_steps_are_one_queue_under_any_of_their_ids(self) -> None:
        queues = self.connect().interface
        a, b = (queues.createQueue("h1", "shell", shell(f"sleep {n}; echo {n} >> {RAN}"), "") for n in [0, 1])
        c = queues.createQueue("h2", "shell", shell(f"echo last >> {RAN}"), f"{a}, {b}")
        draft = json.loads(queues.getQueue(b))
        self.assertEqual((draft["state"], [step["id"] for step in draft["steps"]]), ("draft", [a, b, c]))
        self.assertEqual(json.loads(queues.subQueue(b))["id"], json.loads(queues.subQueue(c))["id"])

        later = queues.createQueue("h2", "shell", shell(f"echo later >> {RAN}"), c)
        self.assertEqual(len(json.loads(queues.subQueue(later))["steps"]), 1)
        self.assertEqual((self.ended(later)["state"], self.ended(a)["state"]), ("succeeded", "succeeded"))
        self.assertEqual(RAN.read_text().split(), ["0", "1", "last", "later"])
        latest = queues.createQueue("h1", "ping", "", a)
        queues.subQueue(latest)
        self.assertEqual(self.ended(latest)["state"], "succeeded")

    def test_stopping_reaches_all_of_a_queue_and_what_waits_for_it(self) -> None:
        queues = self.connect().interface
        first = queues.createQueue("h1", "shell", shell("sleep 60"), "")
        second = queues.createQueue("h1", "shell", shell(f"echo second >> {RAN}"), first)
        queues.subQueue(first)
        waiting = queues.createQueue("h1", "shell", shell(f"echo waiting >> {RAN}"), second)
        queues.subQueue(waiting)
        queues.stopQueue(second)
        self.assertEqual((self.ended(first)["state"], self.ended(waiting)["state"]), ("cancelled", "failed"))
        draft = queues.createQueue("h1", "shell", shell(f"echo draft >> {RAN}"), "")
        queues.stopQueue(draft)
        self.assertEqual((json.loads(queues.subQueue(draft))["state"], RAN.read_text()), ("cancelled", ""))

    def test_crons_in_both_modes(self) -> None:
        crons = self.connect(multiplexed=True).interface
        ids = [
            crons.createCron("h2", m, "shell", shell(f"echo {m} >> {RAN}"), "* * * * * *")
            for m in ["agent", "scheduler"]
        ]
        while set(RAN.read_text().split()) != {"agent", "scheduler"}:
            time.sleep(0.1)
        self.assertEqual({cron["id"] for cron in json.loads(crons.getCron("h2"))["items"]}, set(ids))
        self.refused("does not target h1", crons.deleteCron, "h1", ids[0])
        self.refused("scheduler, agent", crons.createCron, "h2", "other", "ping", "", "@daily")
        self.assertEqual([json.loads(crons.deleteCron("h2", id))["id"] for id in ids], ids)
        self.assertEqual(json.loads(crons.getCron("h2"))["items"], [])
        time.sleep(1)

    def test_an_agents_methods_are_closed_to_clients(self) -> None:
        for client in [self.connect(), self.connect(None)]:
            self.refused("method|login", client.scheduler.dataTransport, reinstruct())

    def test_every_method_is_denied_without_rights_and_audited_with_them(self) -> None:
        admin = self.connect()
        draft = admin.interface.createQueue("h1", "ping", "", "")
        doomed = admin.interface.createQueue("h1", "ping", "", "")
        cron = admin.interface.createCron("h1", "scheduler", "ping", "", "@yearly")
        examples = {
            "instructionTransit": ("job.create", "h1", instruct("ping")),
            "createQueue": ("queue.draft", "h1", "ping", "", ""),
            "subQueue": ("queue.submit", draft),
            "stopQueue": ("queue.stop", doomed),
            "getQueue": ("queue.read", draft),
            "createCron": ("cron.create", "h1", "scheduler", "ping", "", "@yearly"),
            "getCron": ("cron.list", "h1"),
            "deleteCron": ("cron.remove", "h1", cron),
        }
        public = {name for name in vars(InterfaceService.Iface) if not name.startswith("_")} | {
            "instructionTransit"
        }
        self.assertEqual(set(examples), public)
        stranger, nobody, viewer = (
            self.connect(t) for t in [None, os.environ["NOBODY"], os.environ["VIEWER"]]
        )
        self.refused("unauthenticated", stranger.auth.login, "wrong")
        for name, (action, *arguments) in examples.items():
            service = "scheduler" if name == "instructionTransit" else "interface"
            before, is_change = rest.get("/audit/checkpoint")["seq"], not name.startswith("get")
            self.refused("login", getattr(getattr(stranger, service), name), *arguments)
            for client in [nobody, viewer][: 1 + is_change]:
                self.refused("forbidden", getattr(getattr(client, service), name), *arguments)
            getattr(getattr(admin, service), name)(*arguments)
            entries = rest.get("/audit", after_seq=before, action=action)["items"]
            outcomes = [entry["outcome"] for entry in entries if entry["interface"] == "thrift"]
            self.assertEqual(outcomes, ["refused", "refused", "ok"] if is_change else ["refused"], name)


unittest.main()
