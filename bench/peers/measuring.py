"""What the measurements of both peers share: their sizes, processes and statistics."""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Command = Sequence[str | Path]

BASE = Path(__file__).resolve().parents[2] / ".tools/peers"
SALT = BASE / "salt"
ANSIBLE = BASE / "ansible"
# Not 3007.16: its minion never awaits the publish in fire_event_async, so finished jobs
# hang until they time out and pile up, which would flatter anything compared with it.
REQUIREMENTS = {SALT: "salt==3006.29", ANSIBLE: "ansible-core==2.19.15"}
PYTHON = "/usr/bin/python3"  # Debian's optimised build, rather than whatever is on PATH
CORES = len(os.sched_getaffinity(0))

ROUND_TRIPS = 100
CLI_RUNS = 5
FAN_OUTS = 5
SUSTAIN_S = 10.0
CHAIN_STEPS = 50
SETTLE_S = 2.0
STEP_LIMIT_S = 180.0
RUN_LIMIT_S = 600.0

now = time.monotonic
STARTED = now()


def log(message: str) -> None:
    print(f"[{now() - STARTED:6.1f}s] {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, limit: float = STEP_LIMIT_S) -> str:
    done = subprocess.run(
        command, check=False, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=limit
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout.strip()


@contextmanager
def background(command: Command, output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command in its own process group, and end that group afterwards."""
    with output.open("ab") as sink:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # all state is disposable
        process.wait()


def wait_until(ready: Callable[[], bool], what: str, pause: float = 0.01) -> None:
    deadline = now() + STEP_LIMIT_S
    while not ready():
        if now() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write(path: Path, content: str | Json | list[Json]) -> Path:
    """Write text, or data as JSON (which both peers read as YAML)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def timed(action: Callable[[], object]) -> float:
    start = now()
    action()
    return now() - start


def summary(seconds: Sequence[float]) -> Json:
    """Milliseconds; p99 is nearest-rank, and left out of samples too small for it."""
    ms = sorted(s * 1000 for s in seconds)
    result = {"n": len(ms), "min_ms": ms[0], "p50_ms": statistics.median(ms), "max_ms": ms[-1]}
    if len(ms) >= 100:
        result["p99_ms"] = ms[math.ceil(len(ms) * 0.99) - 1]
    return {key: round(value, 2) for key, value in result.items()}


def sample(action: Callable[[], object], count: int, warm_up: int = 1) -> Json:
    return summary([timed(action) for _ in range(warm_up + count)][warm_up:])


def load() -> list[float]:
    return [round(value, 2) for value in os.getloadavg()]


def process_tree(pid: int) -> list[int]:
    found = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in children.read_text().split():
                found += process_tree(int(child))
    return found


def memory(pids: Sequence[int]) -> Json:
    """Mean, over the given processes, of what each uses with all its descendants."""
    kib = {"Pss:": 0, "Rss:": 0}
    processes = 0
    for pid in (member for root in pids for member in process_tree(root)):
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                key, value, *_ = line.split()
                if key in kib:
                    kib[key] += int(value)
            processes += 1
    return {
        "pss_mib": round(kib["Pss:"] / 1024 / len(pids), 1),
        "rss_mib": round(kib["Rss:"] / 1024 / len(pids), 1),
        "processes": round(processes / len(pids), 1),
    }


def size_mib(path: Path) -> float:
    return round(int(run("du", "-sb", path).split()[0]) / 2**20, 1)


def chain_steps(counter: Path) -> list[str]:
    """Shell steps (builtins only) that each fail unless the one before has run."""
    return [f"echo 1 > {counter}"] + [
        f"read n < {counter} && test $n = {step} && echo {step + 1} > {counter}"
        for step in range(1, CHAIN_STEPS)
    ]


def finish_chain(counter: Path) -> None:
    if int(counter.read_text()) != CHAIN_STEPS:
        raise RuntimeError("the chain stopped early")
    counter.unlink()
