"""Checks every host."""

import drover


def exec() -> object:
    # Both limits are short, so that a round is over before the next begins.
    limits = {"timeout_s": 60, "deliver_within_s": 60}
    return {"steps": [{"id": "check", "target": "*", "module": drover.module_name(), **limits}]}
