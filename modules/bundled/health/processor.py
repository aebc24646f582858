"""Records a host's figures, and fails the result if any is past its threshold."""

from __future__ import annotations

import drover


def exec(result: drover.Result) -> drover.Verdict | None:
    if not result.ok:
        return None
    host = result.json()
    figures = [
        ("load per CPU", host["load"]["5m"] / host["cpus"], "", "max_load_per_cpu"),
        ("memory use", host["memory"]["used_percent"], "%", "max_memory_percent"),
        ("process count", host["processes"], "", "max_processes"),
        ("thread count", host["threads"], "", "max_threads"),
    ]
    for disk in host["disks"]:
        figures.append((f"disk use of {disk['mount']}", disk["used_percent"], "%", "max_disk_percent"))
        figures.append(
            (f"inode use of {disk['mount']}", disk["inodes_used_percent"], "%", "max_disk_percent")
        )
    problems = [
        f"{what} is {round(value, 2)}{unit}, over {result.call.text(limit)}{unit}"
        for what, value, unit, limit in figures
        if 0 < result.call.number(limit) < value
    ]
    verdict = drover.Verdict().record(host)
    return verdict.fail("; ".join(problems)) if problems else verdict
