"""Runs on the host. What it prints is the call's log."""

import drover


def exec(call: drover.Call) -> object:
    # Return text, or a dict or list for JSON. To fail, raise drover.Failure("why").
    return call.text("text")
