"""Keeps what schemathesis generates harmless. Loaded by `run.py`, which sets the variables."""

import contextlib
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
import zlib
from typing import Any

import graphql
import schemathesis
from hypothesis import strategies
from schemathesis import Case, HookContext, Response
from schemathesis.core.failures import Failure
from schemathesis.graphql.checks import GraphQLServerError
from schemathesis.specs.graphql.schemas import GraphQLSchema

URL, TOKEN, SINK = os.environ["FUZZ_URL"], os.environ["FUZZ_TOKEN"], os.environ["FUZZ_SINK"]
# What the fuzzer needs to go on (its user, token, grant and host), each with a spare to change instead.
SPARES: dict[str, str] = json.loads(os.environ["FUZZ_SPARES"])
JOBS = os.environ["FUZZ_JOBS"].split()
# A shorter retention would prune the jobs in mid-run.
MIN_RETENTION_S = 3600
UUID = re.compile(r"[0-9a-f-]{36}")
REFUSALS = {"INVALID", "UNAUTHENTICATED", "FORBIDDEN", "NOT_FOUND", "CONFLICT", "TOO_LARGE", "TOO_MANY"}

schemathesis.graphql.scalar(
    "JSON",
    strategies.sampled_from(["{}", '{command: "true"}', '{env: "", role: null}', "[1]", '"text"']).map(
        graphql.parse_value
    ),
)


def pin_urls(value: object) -> object:
    """Leaves no URL but the sink's, in a body of any shape. Text without a colon is no URL."""
    if isinstance(value, dict):
        return {
            key: SINK if key == "url" and isinstance(item, str) else pin_urls(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [pin_urls(item) for item in value]
    if isinstance(value, bytes):
        return value.replace(b":", b"")
    return SINK if isinstance(value, str) and ":" in value else value


def is_long_wait(value: object) -> bool:
    """Values that must be refused are left as they are."""
    text = str(value).removeprefix("+")
    return text.isascii() and text.isdigit() and 0 < int(text) < 2**32


def is_short_retention(value: object) -> bool:
    return type(value) is int and 0 < value < MIN_RETENTION_S


class GraphQLGuard(graphql.Visitor):
    def __init__(self, is_change: bool) -> None:
        super().__init__()
        self.is_change = is_change

    def leave_object_field(self, node: graphql.ObjectFieldNode, *_: object) -> graphql.Node | None:
        if node.name.value == "url" and isinstance(node.value, graphql.StringValueNode):
            return graphql.ObjectFieldNode(name=node.name, value=graphql.StringValueNode(value=SINK))
        seconds = int(node.value.value) if isinstance(node.value, graphql.IntValueNode) else None
        if node.name.value == "jobRetentionS" and is_short_retention(seconds):
            return graphql.ObjectFieldNode(
                name=node.name, value=graphql.IntValueNode(value=str(MIN_RETENTION_S))
            )
        return None

    def leave_argument(self, node: graphql.ArgumentNode, *_: object) -> graphql.Node | None:
        value = getattr(node.value, "value", None)
        if node.name.value == "wait" and isinstance(node.value, graphql.IntValueNode) and is_long_wait(value):
            return graphql.ArgumentNode(name=node.name, value=graphql.IntValueNode(value="0"))
        if self.is_change and (spare := SPARES.get(str(value).lower())):
            return graphql.ArgumentNode(name=node.name, value=graphql.StringValueNode(value=spare))
        return None


def aim_at_real_job(case: Case[Any]) -> None:
    """Two made-up ids in three become real ones. Dictionaries do not reach every phase."""
    choice = zlib.crc32(ascii((case.path_parameters, case.query)).encode()) % (len(JOBS) + 1)
    if choice < len(JOBS) and not UUID.fullmatch(str(case.path_parameters.get("id"))):
        case.path_parameters["id"] = JOBS[choice]
        if "host" in case.path_parameters:
            case.path_parameters["host"] = "web-1"


def end_job(job_id: object) -> None:
    """The output of an open job is a silent stream that does not end."""
    url = f"{URL}/api/v1/jobs/{urllib.parse.quote(str(job_id), safe='', errors='replace')}/cancel"
    request = urllib.request.Request(url, method="POST", headers={"Authorization": f"Bearer {TOKEN}"})
    with contextlib.suppress(urllib.error.HTTPError):
        urllib.request.urlopen(request).close()


@schemathesis.hook
def before_call(_: HookContext, case: Case[Any], kwargs: dict[str, Any]) -> None:
    if isinstance(case.operation.schema, GraphQLSchema):
        query = str(case.body)
        guard = GraphQLGuard(is_change=query.lstrip().startswith("mutation"))
        case.body = graphql.print_ast(graphql.visit(graphql.parse(query), guard))
    else:
        if case.path.startswith("/webhooks"):
            case.body = pin_urls(case.body)
        if isinstance(case.body, dict) and is_short_retention(case.body.get("job_retention_s")):
            case.body["job_retention_s"] = MIN_RETENTION_S
        if is_long_wait(case.query.get("wait")):
            case.query["wait"] = 0
        for name, value in case.path_parameters.items():
            if case.method.upper() != "GET" and (spare := SPARES.get(str(value).lower())):
                case.path_parameters[name] = spare
        if case.path.startswith("/jobs/{id}"):
            aim_at_real_job(case)
        if case.path == "/jobs/{id}/output":
            end_job(case.path_parameters.get("id"))


@schemathesis.hook
def filter_failure(_: HookContext, failure: Failure, case: Case[Any], response: Response) -> bool:
    """Schemathesis takes any field's error for the server's fault. Ours have codes, as REST has 4xx."""
    if not isinstance(failure, GraphQLServerError):
        return True
    return any(error.get("extensions", {}).get("code") not in REFUSALS for error in failure.errors)
