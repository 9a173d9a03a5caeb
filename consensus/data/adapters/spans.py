"""The internal form of a trace's spans, and accessors of their attributes."""

import base64
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from consensus.data.adapters.chat import JsonObject, Payload
from consensus.data.cells import is_missing, parse_structure, resolve_path

type OperationKind = Literal["model_call", "retrieval", "application", "other"]

_EMPTY: Payload = MappingProxyType({})


class Span(NamedTuple):
    """A span, before the convention of its attributes is known. A log record is a partial span with the same ids."""

    trace_id: str
    span_id: str
    parent_id: str
    start_time: Any
    attributes: Payload
    """By dotted name."""
    error: str | None = None
    columns: Payload = _EMPTY
    """The cells that pass through to the row."""
    events: Sequence[tuple[str, Any]] = ()
    """The name and body of each event."""


class Operation(NamedTuple):
    """What a span did. `inputs` and `outputs` may be in the form of any API or framework."""

    kind: OperationKind
    inputs: Any = None
    outputs: Any = None
    parameters: Payload = _EMPTY
    """The request's parameters, including `model`, as chat completions name them."""


def normalize_id(value: Any) -> str:
    """Return an id in hexadecimal. Protobuf's JSON mapping has base64, and OpenTelemetry's console adds 0x."""
    text = "" if is_missing(value) else str(value)
    if len(text) in (12, 24) and text.endswith("="):
        return base64.b64decode(text).hex()
    return text.removeprefix("0x")


def nest_attributes(attributes: Payload) -> JsonObject:
    """Convert dotted names to nested objects. Null values are dropped, and the values are not copied."""
    tree: JsonObject = {}
    branches = {"": tree}

    def get_branch(path: str) -> JsonObject:
        if path not in branches:
            parent_path, _, key = path.rpartition(".")
            existing = (parent := get_branch(parent_path)).get(key)
            parent[key] = branches[path] = dict(existing) if isinstance(existing, Mapping) else {}
        return branches[path]

    for name, value in attributes.items():
        if not is_missing(value) and name not in branches:
            path, _, key = name.rpartition(".")
            get_branch(path)[key] = value
    return tree


def get_attribute(tree: Payload, name: str) -> Any:
    return resolve_path(tree, name.split("."))


def get_object(tree: Payload, name: str) -> JsonObject:
    value = parse_structure(get_attribute(tree, name))
    return dict(value) if isinstance(value, Mapping) else {}


def get_items(tree: Payload, name: str) -> list[JsonObject]:
    """Return a list of objects that is stored as a list, as JSON, or under indexed names such as `name.0.role`."""
    items = parse_structure(get_attribute(tree, name))
    if isinstance(items, Mapping):
        items = [items[index] for index in sorted(filter(str.isdecimal, items), key=int)]
    return [nest_attributes(item) for item in items if isinstance(item, Mapping)] if isinstance(items, list) else []
