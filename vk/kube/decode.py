"""Decodes API responses, leaving out `managedFields`, which any writer can make unreadable.

`managedFields` holds raw JSON that its writer chooses, nested up to 10,000 deep. orjson stops at
1,024 levels, and `json.dumps` and `copy.deepcopy` sooner. An update that leaves it out keeps it
as it is, so objects are read without it unless the caller asks.
"""

import re
from collections.abc import Iterator

import orjson

from vk.kube.resources import Json

__all__ = ["decode", "is_from_kubernetes"]

_OPENING = re.compile(rb'\s*\{\s*"(?:kind|apiVersion|type)"')
# This cannot match inside a string, where every quote has a backslash before it.
_MANAGED_FIELDS = re.compile(rb'[{,]\s*"managedFields"\s*:\s*(?=\[)')
_NEXT_BRACKET = re.compile(rb'(?:[^][{}"]++|"(?:[^"\\]++|\\.)*+")*+(?:([\[{])|[]}])', re.DOTALL)


def is_from_kubernetes(data: bytes) -> bool:
    """Whether `data` at least begins like an object, a list or a watch event."""
    return _OPENING.match(data) is not None


def decode(data: bytes, managed_fields: bool = False) -> Json:
    """Decode an object, a list or a watch event. Raises ValueError unless it is a JSON object.

    With `managed_fields`, those are kept where they can be read.
    """
    try:
        answer = orjson.loads(data)
    except ValueError:
        answer = orjson.loads(b"".join(_without_unreadable_fields(data)))
    if not isinstance(answer, dict):
        raise ValueError("it is not a JSON object")
    if managed_fields:
        return answer
    items = answer.get("items")
    for obj in items if isinstance(items, list) else (answer, answer.get("object")):
        if isinstance(obj, dict) and isinstance(metadata := obj.get("metadata"), dict):
            metadata.pop("managedFields", None)
    return answer


def _without_unreadable_fields(data: bytes) -> Iterator[bytes]:
    """Yield `data` in pieces, with null in place of each `managedFields` that cannot be read."""
    position = 0
    while found := _MANAGED_FIELDS.search(data, position):
        yield data[position : found.end()]
        position = _end_of_array(data, found.end())
        try:
            # Nested as deeply as it would be in a list.
            orjson.loads(b"[[[[%b]]]]" % data[found.end() : position])
            yield data[found.end() : position]
        except ValueError:
            yield b"null"
    yield data[position:]


def _end_of_array(data: bytes, position: int) -> int:
    depth = 0
    while bracket := _NEXT_BRACKET.match(data, position):
        depth += 1 if bracket.lastindex else -1
        position = bracket.end()
        if depth == 0:
            return position
    raise ValueError("it is cut short")
