"""Starts and times Salt."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from measuring import (
    CLI_RUNS,
    CORES,
    FAN_OUTS,
    ROUND_TRIPS,
    SALT,
    SETTLE_S,
    STEP_LIMIT_S,
    SUSTAIN_S,
    Command,
    Json,
    background,
    chain_steps,
    finish_chain,
    listening,
    load,
    log,
    memory,
    now,
    process_tree,
    run,
    sample,
    size_mib,
    timed,
    wait_until,
    write,
)

SALT_PORT = 4506
SALT_CALLS: dict[str, tuple[str, list[str]]] = {
    "noop": ("test.ping", []),
    # Quoted, or Salt's YAML argument parser would turn the command into a boolean.
    "shell": ("cmd.run", ["'true'"]),
}
SALT_MODES = {"processes": True, "threads": False}  # the minion's `multiprocessing`
SALT_COMMON: Json = {
    "enable_fqdns_grains": False,
    "enable_gpu_grains": False,
    "metadata_server_grains": False,
    "ipv6": False,
}


class SaltFleet:
    """One master, its minions and a warm LocalClient; `stack` stops them all."""

    def __init__(self, root: Path, mode: str, stack: ExitStack) -> None:
        import salt.client

        self.root, self.mode, self.stack = root, mode, stack
        self.config = root / "master"
        self.states = root / "states"
        self.states.mkdir(parents=True)
        self.minions: dict[str, int] = {}
        settings = {
            "root_dir": str(self.config),
            "interface": "127.0.0.1",
            "auto_accept": True,
            "job_cache": True,
            "worker_threads": max(3, CORES * 3 // 2),  # Salt's advice: 1.5 per core
            "timeout": 60,  # no find_job polling while the cores are saturated
            "file_roots": {"base": [str(self.states)]},
            "pillar_roots": {"base": []},
        }
        write(self.config / "master", SALT_COMMON | settings)
        wait_until(lambda: not listening(SALT_PORT), "the previous master to go")
        self.master = self.start("salt-master", self.config)
        wait_until(partial(listening, SALT_PORT), "the master")
        self.wait_idle(self.master)
        self.client = stack.enter_context(salt.client.LocalClient(str(self.config / "master")))
        self.client.event.connect_pub()

    def start(self, program: str, config: Path) -> int:
        command: Command = [SALT / "bin" / program, "-c", config]
        return self.stack.enter_context(background(command, config / "output.log")).pid

    @staticmethod
    def wait_idle(*pids: int) -> None:
        """Wait for these process trees to use under a fifth of a core."""

        def ticks() -> int:
            total = 0
            for pid in (member for root in pids for member in process_tree(root)):
                with suppress(OSError):
                    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                    total += int(fields[11]) + int(fields[12])
            return total

        def idle() -> bool:
            before = ticks()
            time.sleep(1)
            return ticks() - before < os.sysconf("SC_CLK_TCK") / 5

        wait_until(idle, "Salt to go idle")

    def grow(self, size: int) -> None:
        """Start minions, a few at a time, until `size` of them answer."""
        waiting = [f"host{index}" for index in range(len(self.minions), size)]
        starting: set[str] = set()
        deadline = now() + STEP_LIMIT_S
        while waiting or starting:
            if now() > deadline:
                raise TimeoutError(f"minions never started: {sorted(starting)}")
            while waiting and len(starting) < 3 * CORES:
                name = waiting.pop(0)
                settings = {
                    "id": name,
                    "root_dir": str(self.root / name),
                    "master": "127.0.0.1",
                    "multiprocessing": SALT_MODES[self.mode],
                    "mine_enabled": False,
                    "acceptance_wait_time": 1,
                }
                write(self.root / name / "minion", SALT_COMMON | settings)
                self.minions[name] = self.start("salt-minion", self.root / name)
                starting.add(name)
            event = self.client.event.get_event(1, "salt/minion/*/start", match_type="fnmatch")
            if event:
                starting.discard(event["id"])
        self.call(list(self.minions), *SALT_CALLS["noop"])

    def publish(self, targets: list[str], function: str, args: list[str]) -> str:
        return str(self.client.run_job(targets, function, args, tgt_type="list")["jid"])

    def next_return(self) -> Json:
        event: Json | None = self.client.event.get_event(60, "salt/job/*/ret/*", match_type="fnmatch")
        if not event or event.get("retcode") != 0:
            raise RuntimeError(f"missing or failed return: {event}")
        return event

    def call(self, targets: list[str], function: str, args: list[str]) -> None:
        """Block on the event bus: LocalClient.cmd polls, and is slower."""
        jid, pending = self.publish(targets, function, args), set(targets)
        while pending:
            event = self.next_return()
            if event["jid"] == jid:
                pending.discard(event["id"])

    def sustained(self) -> float:
        """Shell commands per second, with two fleet-wide jobs always in flight."""
        targets, answered = list(self.minions), 0
        pending: dict[str, int] = {}
        start = now()
        while now() - start < SUSTAIN_S or pending:
            while now() - start < SUSTAIN_S and len(pending) < 2:
                pending[self.publish(targets, *SALT_CALLS["shell"])] = len(targets)
            jid = self.next_return()["jid"]
            answered += 1
            pending[jid] -= 1
            if not pending[jid]:
                del pending[jid]
        return round(answered / (now() - start), 1)

    def chains(self, host: str) -> Json:
        counter = self.root / "counter"
        steps = chain_steps(counter)

        def write_sls(name: str, state: str, options: Callable[[str], list[Json]]) -> None:
            sls = {
                f"step{i}": {state: options(step) + [{"require": [f"step{i - 1}"]}] * (i > 0)}
                for i, step in enumerate(steps)
            }
            write(self.states / f"{name}.sls", sls)

        def sequential() -> None:
            for step in steps:
                self.call([host], "cmd.run", [step])

        write_sls("local", "cmd.run", lambda step: [{"name": step}])
        write_sls(
            "orch",
            "salt.function",
            lambda step: [{"name": "cmd.run"}, {"tgt": host}, {"arg": [step]}],
        )
        ways: dict[str, Callable[[], object]] = {
            "sequential_client_s": sequential,
            "minion_side_state_s": lambda: self.call([host], "state.apply", ["local"]),
            "orchestrate_cli_s": lambda: run(
                SALT / "bin/salt-run", "-c", self.config, "state.orchestrate", "orch"
            ),
        }
        result = {}
        for name, way in ways.items():
            result[name] = round(timed(way), 2)
            finish_chain(counter)
        return result

    def measure_one_host(self) -> Json:
        result: Json = {"agent_start_to_answer_s": round(timed(partial(self.grow, 1)), 2)}
        ((host, pid),) = self.minions.items()
        self.wait_idle(self.master, pid)
        result |= {"agent_idle": memory([pid]), "master_idle": memory([self.master])}
        for name, call in SALT_CALLS.items():
            result[name] = sample(partial(self.call, [host], *call), ROUND_TRIPS, warm_up=5)
        return result | {"load": load()}

    def measure_fleet(self, hosts: int) -> Json:
        result: Json = {"mode": self.mode}
        for name, (function, args) in SALT_CALLS.items():
            cli = partial(run, SALT / "bin/salt", "-c", self.config, "host0", function, *args)
            result[f"one_host_cli_{name}"] = sample(cli, CLI_RUNS, warm_up=0)
        log("chains")
        result["one_host_chain"] = self.chains("host0")
        log(f"starting {hosts} minions")
        result["fleet_start_s"] = round(timed(partial(self.grow, hosts)), 1)
        log("fan-out")
        time.sleep(SETTLE_S)
        result["agent_idle"] = memory(list(self.minions.values()))
        result["master_idle"] = memory([self.master])
        for name, call in SALT_CALLS.items():
            fan_out = partial(self.call, list(self.minions), *call)
            result[f"fan_out_{name}"] = sample(fan_out, FAN_OUTS)
        log("sustained")
        return result | {"sustained_shell_per_s": self.sustained(), "load": load()}


def measure_salt(root: Path, hosts: int, mode: str) -> Json:
    one_host = {}
    for candidate in SALT_MODES if mode == "best" else [mode]:
        log(f"one host, {candidate}")
        with ExitStack() as stack:
            one_host[candidate] = SaltFleet(root / candidate, candidate, stack).measure_one_host()
    best = min(one_host, key=lambda name: one_host[name]["shell"]["p50_ms"])
    log(f"fleet, {best}")
    with ExitStack() as stack:
        fleet = SaltFleet(root / "fleet", best, stack)
        fleet.grow(1)
        measured = fleet.measure_fleet(hosts)
    (package,) = SALT.glob("lib/python*/site-packages/salt")
    return {
        "version": run(SALT / "bin/salt", "--version"),
        "agent_install_mib": {"venv": size_mib(SALT), "salt_package_only": size_mib(package)},
        "one_host": one_host,
        "fleet": measured,
    }
