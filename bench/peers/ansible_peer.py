"""Starts and times Ansible over OpenSSH."""

from __future__ import annotations

import itertools
import math
import os
import signal
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from measuring import (
    ANSIBLE,
    CLI_RUNS,
    FAN_OUTS,
    PYTHON,
    ROUND_TRIPS,
    SETTLE_S,
    SUSTAIN_S,
    Json,
    background,
    chain_steps,
    finish_chain,
    listening,
    load,
    log,
    memory,
    now,
    run,
    sample,
    size_mib,
    summary,
    timed,
    wait_until,
    write,
)

SSH_PORT = 2222
ANSIBLE_CALLS = {"noop": ("ping", ""), "shell": ("shell", "true"), "raw": ("raw", "true")}
ANSIBLE_CALLBACK = """\
import os, time
from ansible.plugins.callback import CallbackBase

class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "stamps"

    def v2_runner_on_ok(self, result):
        with open(os.environ["PEERS_STAMPS"], "a") as stamps:
            print(time.monotonic(), file=stamps)
"""


class AnsibleFleet:
    """One sshd on N loopback addresses, so that each host has its own connection."""

    def __init__(self, root: Path, hosts: int) -> None:
        self.root = root
        self.hosts = [f"127.0.1.{index + 1}" for index in range(hosts)]
        self.stamps = root / "stamps"
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key)
        write(root / "known_hosts", "fleet " + (root / "host_key.pub").read_text())
        write(root / "callbacks/stamps.py", ANSIBLE_CALLBACK)
        write(root / "inventory", "\n".join(self.hosts))
        self.sshd_config = self.write_lines(
            "sshd_config",
            f"ListenAddress 0.0.0.0:{SSH_PORT}",  # the namespace has nothing but loopback
            f"HostKey {root}/host_key",
            f"AuthorizedKeysFile {root}/user_key.pub",
            f"SetEnv HOME={root} TMPDIR={root}",  # keeps root's slow .bashrc out of it
            "AuthenticationMethods publickey",
            "PermitUserRC no",
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "UseDNS no",
            "MaxStartups 300",
            "Subsystem sftp internal-sftp",
        )
        self.ssh_config = self.write_lines(
            "ssh_config",
            f"Port {SSH_PORT}",
            f"IdentityFile {root}/user_key",
            f"UserKnownHostsFile {root}/known_hosts",
            "HostKeyAlias fleet",
            "IdentitiesOnly yes",
            "KexAlgorithms curve25519-sha256",
            "ControlMaster auto",
            "ControlPersist 600",
            f"ControlPath {root}/mux-%h",
        )
        config = self.write_lines(
            "ansible.cfg",
            "[defaults]",
            f"inventory = {root}/inventory",
            f"forks = {hosts}",
            "gathering = explicit",
            f"interpreter_python = {PYTHON}",
            f"remote_tmp = {root}/remote",
            f"callback_plugins = {root}/callbacks",
            "timeout = 60",
            "[ssh_connection]",
            "pipelining = True",
            f"ssh_args = -F {self.ssh_config}",
        )
        os.environ.update(ANSIBLE_CONFIG=str(config), PEERS_STAMPS=str(self.stamps))

    def write_lines(self, name: str, *lines: str) -> Path:
        return write(self.root / name, "\n".join(lines) + "\n")

    def ad_hoc(self, module: str, args: str) -> None:
        run(ANSIBLE / "bin/ansible", self.hosts[0], "-m", module, "-a", args)

    def play(self, hosts: list[str], calls: list[tuple[str, str]], strategy: str = "linear") -> list[float]:
        """Run one task per call; return the time at which each result arrived."""
        tasks = [{module: args or None} for module, args in calls]
        play = {"hosts": hosts, "strategy": strategy, "tasks": tasks}
        write(self.stamps, "")
        run(ANSIBLE / "bin/ansible-playbook", write(self.root / "play.yml", [play]))
        stamps = [float(line) for line in self.stamps.read_text().split()]
        if len(stamps) != len(hosts) * len(calls):
            raise RuntimeError(f"only {len(stamps)} results arrived")
        return stamps

    def rounds(self, hosts: list[str], call: tuple[str, str], count: int) -> Json:
        """Time per task inside a running playbook, after one warm-up task."""
        ends = self.play(hosts, [call] * (count + 1))[len(hosts) - 1 :: len(hosts)]
        return summary([after - before for before, after in itertools.pairwise(ends)])

    def sustained(self, call: tuple[str, str], round_ms: float) -> float:
        """Results per second of a free-strategy play sized to last about SUSTAIN_S."""
        tasks = math.ceil(SUSTAIN_S * 1000 / round_ms)
        # A local first task marks the moment at which start-up is over.
        stamps = self.play(self.hosts, [("debug", "msg=go")] + [call] * tasks, "free")
        return round(tasks * len(self.hosts) / (stamps[-1] - stamps[0]), 1)

    def connections(self) -> list[int]:
        """The pids of the ControlPersist masters, which detach from their parents."""
        pids = []
        for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                if cmdline.read_text().startswith(f"ssh: {self.root}/mux-"):
                    pids.append(int(cmdline.parent.name))
        return pids

    def disconnect(self) -> None:
        for pid in self.connections():
            os.kill(pid, signal.SIGTERM)


def measure_ansible(root: Path, hosts: int) -> Json:
    fleet = AnsibleFleet(root, hosts)
    first = fleet.hosts[:1]
    Path("/run/sshd").mkdir()  # on the namespace's own /run
    with ExitStack() as stack:
        start = now()
        command = ["/usr/sbin/sshd", "-D", "-e", "-f", str(fleet.sshd_config)]
        sshd = stack.enter_context(background(command, root / "sshd.log")).pid
        stack.callback(fleet.disconnect)
        wait_until(partial(listening, SSH_PORT), "sshd")
        fleet.ad_hoc(*ANSIBLE_CALLS["noop"])
        one: Json = {"sshd_start_to_cli_answer_s": round(now() - start, 2)}
        time.sleep(SETTLE_S)
        one["sshd_idle_with_connection"] = memory([sshd])
        for name, call in ANSIBLE_CALLS.items():
            log(f"one host, {name}")
            one[name] = fleet.rounds(first, call, ROUND_TRIPS)
            one[f"cli_{name}"] = sample(partial(fleet.ad_hoc, *call), CLI_RUNS, warm_up=0)
        for name in ("shell", "raw"):
            log(f"chain, {name}")
            calls = [(name, step) for step in chain_steps(root / "counter")]
            one[f"chain_{name}_cli_s"] = round(timed(partial(fleet.play, first, calls)), 2)
            finish_chain(root / "counter")
        one["load"] = load()

        many: Json = {}
        for name, call in ANSIBLE_CALLS.items():
            log(f"fleet, {name}")
            many[f"fan_out_{name}"] = rounds = fleet.rounds(fleet.hosts, call, FAN_OUTS)
            if name != "noop":
                many[f"sustained_{name}_per_s"] = fleet.sustained(call, rounds["p50_ms"])
        many |= {"controller_idle_per_connection": memory(fleet.connections()), "load": load()}
    fields = "${Version} ${Installed-Size}"
    openssh, openssh_kib = run("dpkg-query", "-W", "-f", fields, "openssh-server").split()
    return {
        "version": run(ANSIBLE / "bin/ansible", "--version").splitlines()[0],
        "openssh": openssh,
        "install_mib": {
            "controller_venv": size_mib(ANSIBLE),
            "openssh_server_package": round(int(openssh_kib) / 1024, 1),
        },
        "one_host": one,
        "fleet": many,
    }
