"""Parses the YAML or JSON of a user's file, and refuses what would take too long to expand."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from vk.errors import VkError
from vk.inputs import files

__all__ = ["Loader", "as_text", "read"]

MAX_DEPTH = 32  # A kubeconfig has 7 levels. Parsers recurse, and overflow at some hundreds.
MAX_NODES = 250_000  # Keys, values and items. A kubeconfig has about 40 for each cluster.

# libyaml is many times quicker, and helm and kubectl use a port of it. PyYAML may come without.
Loader: TypeAlias = yaml.SafeLoader
if yaml.__with_libyaml__:
    Loader = yaml.CSafeLoader  # type: ignore[misc, assignment]


class _PastLimit(Exception):
    """The document is too large or too deep. The message says which."""


_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"has more than {MAX_NODES:,} keys and values, with its aliases written out"


def read(path: Path, what: str, limit: int, loader: type[Loader]) -> Iterator[Any]:
    """Parse the file's documents one by one, and yield those that are not empty.

    `limit` is the most bytes that the file may have, also with its aliases written out. Raises
    VkError if the file is unreadable, invalid or too large. `what` names the file in the error.
    """
    text = files.read_text(path, what, limit)
    try:
        for document in _parse(text, limit, loader):
            if document is not None:
                _check_nesting(document)
                yield document
    except _PastLimit as error:
        raise VkError(f"the {what} {path} {error}. Check the path, or simplify it.") from None
    # A tag such as `!!bool maybe` makes PyYAML raise whatever the conversion does.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise VkError(f"the {what} {path} {_explain(error)}. Correct it.") from None


def _explain(error: Exception) -> str:
    """Say what is wrong and where, without the parser's quotation of a line that may hold a key."""
    invalid = "is not valid YAML or JSON"
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return invalid
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a limit of its own.
        return _TOO_DEEP
    # The other errors name a tag or an alias, which may be a password that starts with ! or *.
    is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
    cause = f": {error.problem}" if is_syntax and yaml.__with_libyaml__ else ""
    return f"{invalid} at line {error.problem_mark.line + 1}{cause}"


def as_text(loader: Loader, node: yaml.ScalarNode) -> str:
    """Return a scalar as it was written. Register this as a tag's constructor in a loader."""
    return loader.construct_scalar(node)


def _parse(text: str, limit: int, loader: type[Loader]) -> Iterable[Any]:
    """Return the text's documents: one if it is JSON, or else YAML's, each measured first."""
    # JSON first, since libyaml refuses the pair of escapes in which JSON may write an emoji. What
    # is too deep for JSON's parser is refused as YAML.
    with contextlib.suppress(ValueError, RecursionError):
        return [json.loads(text)]
    documents = yaml.load_all(text, loader)
    return (next(documents) for _ in _measure(yaml.parse(text, loader), limit))


@dataclass(frozen=True)
class _Size:
    nodes: int = 0
    characters: int = 0


def _measure(events: Iterator[yaml.Event], limit: int) -> Iterator[None]:
    """Add up the size that YAML would have with its aliases written out, without building it.

    Yields at the end of each document that is safe to build.
    """
    nodes = characters = 0
    anchored: dict[str | None, _Size] = {}
    unfinished: list[tuple[str | None, _Size]] = []  # Each collection's anchor, and where it began.
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, _Size(nodes, characters)))
            anchored[event.anchor] = _Size(MAX_NODES)  # Inside itself, its alias has no end.
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            anchored[anchor] = _Size(nodes - start.nodes, characters - start.characters)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = _Size(1, len(event.value))
            size = anchored.get(event.anchor, _Size())  # The loader reports an unknown alias.
            nodes, characters = nodes + size.nodes, characters + size.characters
        elif isinstance(event, yaml.DocumentEndEvent):
            yield
        if len(unfinished) > MAX_DEPTH:
            raise _PastLimit(_TOO_DEEP)
        if nodes > MAX_NODES:
            raise _PastLimit(_TOO_MANY)
        if characters > limit:
            raise _PastLimit(f"is over {files.in_units(limit)} with its aliases written out")


def _check_nesting(document: object) -> None:
    """Raise _PastLimit if the parsed document is too deep or has too many nodes.

    JSON has had no check before this one, and aliases can add levels to YAML.
    """
    level, nodes = [document], 0
    for _ in range(MAX_DEPTH):
        level = [child for each in level for child in _children(each)]
        if (nodes := nodes + len(level)) > MAX_NODES:
            raise _PastLimit(_TOO_MANY)
    if any(isinstance(each, dict | list | tuple) for each in level):
        raise _PastLimit(_TOO_DEEP)


def _children(value: object) -> list[Any]:
    """Return a dict's keys and values, or a list's items. Empty for a scalar."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list | tuple) else []
