"""Runs on the scheduler by the rule in module.toml. Returns a queue to submit, or None."""

import drover


def exec() -> object:
    return {"steps": [{"id": "call", "target": "*", "module": drover.module_name()}]}
