"""Drover's module SDK for Python 3.8 and later.

worker.py      def exec(call: drover.Call) -> object
processor.py   def exec(result: drover.Result) -> drover.Verdict | None
tasker.py      def exec() -> object

Text is returned as it is, None as nothing, and anything else as JSON. What a part prints is its log.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import os
import struct
import sys
from typing import Any, Callable, Mapping

__all__ = ["Call", "Failure", "Result", "Verdict", "module_name"]


def module_name() -> str:
    """The name under which this module is published."""
    return os.environ["DROVER_MODULE"]


class Failure(Exception):
    """Fails the call with a message and, optionally, a result. No stack trace is sent."""

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class Call:
    """What a Worker is asked to do. Parameters have been validated, and defaults filled in."""

    def __init__(self, fields: Mapping[int, Any]) -> None:
        self.module: str = fields.get(1, "")
        self.id: str = fields.get(2, "")
        self.params: dict[str, str] = fields.get(3, {})
        self.job_id: str | None = fields.get(10)
        self.variables: dict[str, str] = fields.get(15, {})
        self.secrets: dict[str, str] = fields.get(17, {})

    def text(self, name: str) -> str:
        if name not in self.params:
            raise Failure(f"there is no parameter {name}")
        return self.params[name]

    def integer(self, name: str) -> int:
        try:
            return int(self.text(name))
        except ValueError:
            raise Failure(f"the parameter {name} is not an integer") from None

    def number(self, name: str) -> float:
        try:
            return float(self.text(name))
        except ValueError:
            raise Failure(f"the parameter {name} is not a number") from None

    def boolean(self, name: str) -> bool:
        text = self.text(name)
        if text not in ("true", "false"):
            raise Failure(f"the parameter {name} is not true or false")
        return text == "true"


class Result:
    """How a Worker's call ended on one host."""

    def __init__(self, fields: Mapping[int, Any]) -> None:
        self.call = Call(fields.get(1, {}))
        self.host: str = fields.get(2, "")
        self.duration_ms: int = fields.get(3, 0)
        self.text: str = fields.get(4, "")
        self.exit_code: int | None = fields.get(11)
        self.error: str | None = fields.get(12)

    @property
    def ok(self) -> bool:
        """Whether the Worker succeeded."""
        return self.exit_code == 0

    def json(self) -> Any:
        return json.loads(self.text)


class Verdict:
    """What a Processor has to say about a result."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def record(self, record: Mapping[str, object]) -> Verdict:
        """Stores a record."""
        self._lines.append(_to_json({"record": dict(record)}) + "\n")
        return self

    def fail(self, why: str) -> Verdict:
        """Fails the Worker's result."""
        self._lines.append(_to_json({"fail": str(why)}) + "\n")
        return self

    def __str__(self) -> str:
        return "".join(self._lines)


# The rest serves calls: framed Thrift, in the strict binary protocol.

_STOP, _I32, _STRING, _STRUCT, _MAP, _SET, _LIST = 0, 8, 11, 12, 13, 14, 15
_UNUSED_WIDTHS = {2: 1, 3: 1, 4: 8, 6: 2, 10: 8, 16: 16}
_CALL, _REPLY, _EXCEPTION = b"\x80\x01\x00\x01", b"\x80\x01\x00\x02", b"\x80\x01\x00\x03"
_UNKNOWN_METHOD = 1
_INT = struct.Struct(">i")
_FIELD = struct.Struct(">Bh")
_PARTS = {"Worker:exec": "worker", "Processor:exec": "processor", "Tasker:exec": "tasker"}

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_loaded: dict[str, Callable[..., object]] = {}


class _Reader:
    def __init__(self, frame: bytes) -> None:
        self.take = io.BytesIO(frame).read

    def integer(self) -> int:
        return int.from_bytes(self.take(4), "big", signed=True)

    def string(self) -> str:
        return self.take(self.integer()).decode("utf-8", "replace")

    def fields(self) -> dict[int, Any]:
        fields = {}
        while (kind := self.take(1)[0]) != _STOP:
            number = int.from_bytes(self.take(2), "big")
            fields[number] = self.value(kind)
        return fields

    def value(self, kind: int) -> Any:
        """Reads a value. Those of types that no known field has are skipped."""
        if kind == _STRING:
            return self.string()
        if kind == _STRUCT:
            return self.fields()
        if kind == _I32:
            return self.integer()
        if kind == _MAP:
            keys, values = self.take(2)
            pairs = [(self.value(keys), self.value(values)) for _ in range(self.integer())]
            return dict(pairs) if keys == _STRING else {}
        if kind in (_SET, _LIST):
            items = self.take(1)[0]
            for _ in range(self.integer()):
                self.value(items)
        else:
            self.take(_UNUSED_WIDTHS[kind])
        return None


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "replace")
    return _INT.pack(len(data)) + data


def _field(number: int, text: str | None) -> bytes:
    return b"" if text is None else _FIELD.pack(_STRING, number) + _string(text)


def _failure(message: str, output: str | None, trace: str | None) -> bytes:
    return _FIELD.pack(_STRUCT, 1) + _field(1, message) + _field(2, output) + _field(3, trace) + b"\0"


def _render(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return str(value) if isinstance(value, Verdict) else _to_json(value)


def _run(part: str, argument: Mapping[int, Any]) -> object:
    if part not in _loaded:
        _loaded[part] = importlib.import_module(part).exec
    if part == "tasker":
        return _loaded[part]()
    return _loaded[part](Call(argument) if part == "worker" else Result(argument))


def _outcome(part: str, argument: Mapping[int, Any]) -> bytes:
    # Nested, because a Failure's result may itself not be JSON.
    try:
        try:
            return _field(0, _render(_run(part, argument)))
        except Failure as failure:
            return _failure(str(failure), None if failure.result is None else _render(failure.result), None)
    except BaseException as error:  # sys.exit() too must end only this call
        import traceback  # here, to keep it out of the start-up time

        message = type(error).__name__
        with contextlib.suppress(Exception):
            message += ": " + str(error).splitlines()[0]
        return _failure(message, None, traceback.format_exc())


def _answer(frame: bytes) -> bytes:
    reader = _Reader(frame)
    if reader.take(4) != _CALL:
        raise ValueError("not a Thrift call")
    name = reader.string()
    header = _string(name) + reader.take(4)
    if name not in _PARTS:
        kind = _FIELD.pack(_I32, 2) + _INT.pack(_UNKNOWN_METHOD)
        return _EXCEPTION + header + _field(1, f"unknown method {name}") + kind + b"\0"
    return _REPLY + header + _outcome(_PARTS[name], reader.fields().get(1, {})) + b"\0"


def _serve() -> None:
    logs, pid = (sys.stdout, sys.stderr), os.getpid()
    for log in logs:
        if isinstance(log, io.TextIOWrapper):
            # By line, so that a call that is killed keeps its log.
            log.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    with open(os.environ["DROVER_CALLS"], "rb") as calls, open(os.environ["DROVER_REPLIES"], "wb") as replies:
        while len(length := calls.read(4)) == 4:
            size = _INT.unpack(length)[0]
            frame = calls.read(size)
            if len(frame) < size:
                break
            reply = _answer(frame)
            if os.getpid() != pid:  # a child that the module forked has nobody to answer
                break
            for log in (sys.stdout, sys.stderr, *logs):
                try:  # noqa: SIM105 - cheaper than suppress(), on every call
                    log.flush()
                except Exception:  # the module may have closed or replaced it
                    pass
            replies.write(_INT.pack(len(reply)) + reply)
            replies.flush()


if __name__ == "__main__":
    # Otherwise `import drover` would load a second copy, with a different Failure class.
    sys.modules["drover"] = sys.modules[__name__]
    status = 0
    try:
        _serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    os._exit(status)  # without waiting for threads that the module left
