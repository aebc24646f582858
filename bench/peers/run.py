"""Baseline Salt and Ansible on one machine. Each subcommand prints one JSON object.

    run.py install
    run.py salt --hosts 50
    run.py ansible --hosts 20

Needs root on Debian. A measurement re-executes itself in private network (loopback
only), mount and PID namespaces, with all configuration and state in a temporary
directory. Every answer is checked: a missing or wrong one fails the run.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from ansible_peer import measure_ansible
from measuring import (
    BASE,
    CORES,
    PYTHON,
    REQUIREMENTS,
    RUN_LIMIT_S,
    STARTED,
    Json,
    load,
    now,
    run,
    write,
)
from salt_peer import SALT_MODES, measure_salt


def install() -> Json:
    os.environ.update(DEBIAN_FRONTEND="noninteractive", PIP_NO_CACHE_DIR="1")
    needs = {"iproute2": "ip", "openssh-server": "sshd", "openssh-client": "ssh"}
    missing = [package for package, program in needs.items() if not shutil.which(program)]
    if subprocess.run([PYTHON, "-c", "import ensurepip"], check=False, capture_output=True).returncode:
        missing.append("python3-venv")
    if "openssh-server" in missing and Path("/run/systemd/system").exists():
        sys.exit("installing openssh-server here would start a system sshd: install it yourself")
    if missing:
        apt = partial(run, "apt-get", "-y", "-o", "DPkg::Lock::Timeout=120", limit=RUN_LIMIT_S)
        apt("update")
        apt("install", "--no-install-recommends", *missing)
    for venv, requirement in REQUIREMENTS.items():
        run(PYTHON, "-m", "venv", venv)
        run(venv / "bin/pip", "install", "--quiet", requirement, limit=RUN_LIMIT_S)
    return {venv.name: run(venv / "bin/pip", "freeze").split() for venv in REQUIREMENTS}


def isolate(root: Path) -> None:
    """Finish the namespaces: loopback up, an empty /run, and no DNS."""
    if os.getppid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to run outside the private namespaces")
    run("ip", "link", "set", "lo", "up")
    run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/run")
    names = f"localhost {socket.gethostname()}"
    for name, text in {
        "hosts": f"127.0.0.1 {names}\n::1 {names}\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
    }.items():
        run("mount", "--no-mtab", "--bind", write(root / name, text), f"/etc/{name}")


def measure(options: argparse.Namespace) -> Json:
    root: Path = options.inside
    isolate(root)
    result: Json = {
        "peer": options.command,
        "hosts": options.hosts,
        "cores": CORES,
        "python": sys.version.split()[0],
        "load_before": load(),
    }
    if options.command == "salt":
        result |= measure_salt(root, options.hosts, options.mode)
    else:
        result |= measure_ansible(root, options.hosts)
    return result | {"load_after": load(), "run_s": round(now() - STARTED)}


def enter_namespaces(peer: str) -> int:
    """Re-execute under the peer's Python. Nothing outlives the PID namespace."""
    python = BASE / peer / "bin/python"
    if not python.exists():
        sys.exit("run `run.py install` first")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="peers-") as root:
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        reaper = ["sh", "-c", '"$@"; exit $?', "sh"]  # PID 1, which collects orphans
        script = [str(python), "-B", str(Path(__file__).resolve()), "--inside", root, *sys.argv[1:]]
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": root,
            "TMPDIR": root,
            "SHELL": "/bin/sh",
            "LANG": "C.UTF-8",
        }
        return subprocess.run(
            unshare + reaper + script, cwd=root, env=environment, timeout=RUN_LIMIT_S, check=False
        ).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("install", help="install both peers")
    salt = commands.add_parser("salt", help="measure Salt")
    salt.add_argument("--hosts", type=int, default=50)
    salt.add_argument(
        "--mode",
        choices=["best", *SALT_MODES],
        default="best",
        help="how minions run jobs; `best` tries both on one host and uses the faster",
    )
    ansible = commands.add_parser("ansible", help="measure Ansible")
    ansible.add_argument("--hosts", type=int, default=20)
    options = parser.parse_args()
    if options.command == "install":
        result = install()
    elif not 1 <= options.hosts <= 250:
        parser.error("--hosts must be between 1 and 250")
    elif options.inside:
        result = measure(options)
    else:
        return enter_namespaces(options.command)
    print(json.dumps(result, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
