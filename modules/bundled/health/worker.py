"""Reads a Linux host's figures from /proc."""

from __future__ import annotations

import os
import re
from pathlib import Path

import drover


def exec(call: drover.Call) -> object:
    if not os.path.exists("/proc/loadavg"):
        raise drover.Failure("this module needs Linux's /proc")
    one, five, fifteen, tasks = read("loadavg")[0][:4]
    return {
        "cpus": os.cpu_count() or 1,
        "load": {"1m": float(one), "5m": float(five), "15m": float(fifteen)},
        "memory": memory(),
        "disks": disks(),
        "processes": sum(name.isdigit() for name in os.listdir("/proc")),
        "threads": int(tasks.split("/")[1]),
    }


def read(name: str) -> list[list[str]]:
    return [
        [os.fsdecode(word) for word in line.split()] for line in Path("/proc", name).read_bytes().splitlines()
    ]


def percent(part: int, whole: int) -> float:
    return round(100 * part / whole, 1) if whole else 0.0


def memory() -> dict[str, float]:
    size = {words[0].rstrip(":"): int(words[1]) * 1024 for words in read("meminfo")}
    total, available = size["MemTotal"], size.get("MemAvailable", size["MemFree"])
    return {
        "total_bytes": total,
        "available_bytes": available,
        "used_percent": percent(total - available, total),
        "swap_total_bytes": size["SwapTotal"],
        "swap_used_bytes": size["SwapTotal"] - size["SwapFree"],
    }


def disks() -> list[dict[str, object]]:
    # Only local file systems, because asking a dead network mount would hang.
    local = {words[0] for words in read("filesystems") if words[0] != "nodev"} | {"zfs"}
    found: dict[str, dict[str, object]] = {}
    for device, escaped, kind, options, *_ in read("mounts"):
        mount = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        # A read-only image is always full, and a bind mount repeats its device.
        if (kind not in local and mount != "/") or "ro" in options.split(",") or device in found:
            continue
        try:
            stat = os.statvfs(mount)
        except OSError as error:
            print(f"skipped {mount}: {error}")
            continue
        used = stat.f_blocks - stat.f_bfree
        found[device] = {
            "mount": mount,
            "total_bytes": stat.f_blocks * stat.f_frsize,
            "available_bytes": stat.f_bavail * stat.f_frsize,
            # As in df, the blocks that are kept for root do not count as free.
            "used_percent": percent(used, used + stat.f_bavail),
            "inodes_used_percent": percent(stat.f_files - stat.f_ffree, stat.f_files),
        }
    return list(found.values())
