"""Writes the parts of charts/vk that follow from vk/config.py. Run it with `python -m`."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vk import config, layout
from vk.install import helm
from vk.kube.resources import Json
from vk.option_kinds import Choice, Map, Option

# In each file, everything after the line with this text is replaced.
MARKER = "What follows is generated from vk/config.py"


def wanted() -> dict[Path, str]:
    """What each of the files should hold."""
    generated = {
        "values.yaml": "".join(_values()),
        "values.schema.json": _schema(),
        "flags.yaml": "".join(_flags()),
    }
    files = {}
    for name, text in generated.items():
        path = helm.chart(layout.CHART) / name
        old = path.read_text()
        files[path] = old[: old.index("\n", old.index(MARKER)) + 1] + text
    return files


def _options() -> Iterator[tuple[list[str], Option, Any]]:
    """Each option that is a value of the chart, with its path and the default of `vk run`."""
    for name, option in config.DECLARED.items():
        if option.path:
            yield option.path.split("."), option, getattr(config.DEFAULTS, name)


def _tree() -> Json:
    """The options with their defaults, nested as the chart's values are."""
    tree: Json = {}
    for (*parents, key), option, default in _options():
        parent = tree
        for each in parents:
            parent = parent.setdefault(each, {})
        parent[key] = (option, default)
    return tree


def _values(tree: Json | None = None, indent: str = "") -> Iterator[str]:
    for key, entry in (tree or _tree()).items():
        if isinstance(entry, dict):
            yield f"{indent}{key}:\n"
            yield from _values(entry, indent + "  ")
            continue
        option, default = entry
        if option.chart_default is not None:
            default = option.chart_default
        elif default in (None, (), {}):
            default = option.empty()
        keys = option.key_flags if isinstance(option, Map) else ()
        flags = ", ".join([*(f"--{each}" for each in keys), option.flag])
        comment = f"{flags}: {option.chart_help or option.help.removesuffix(' Repeatable.')}"
        for line in textwrap.wrap(comment, 96 - len(indent), break_on_hyphens=False):
            yield f"{indent}# {line}\n"
        yield f"{indent}{key}: {json.dumps(default)}\n"


def _schema() -> str:
    lines = [f'    "{key}": {json.dumps(_schema_of(entry))}' for key, entry in _tree().items()]
    return ",\n".join(lines) + "\n  }\n}\n"


def _schema_of(entry: Json | tuple[Option, Any]) -> Json:
    if isinstance(entry, dict):
        properties = {key: _schema_of(each) for key, each in entry.items()}
        return {"type": "object", "additionalProperties": False, "properties": properties}
    option, default = entry
    if isinstance(option, Choice) and default is None:
        return {"enum": [option.empty(), *option.choices]}
    return option.schema()


def _flags() -> Iterator[str]:
    for path, option, default in _options():
        entry = {"flag": option.flag[2:], "path": path, "kind": option.kind, "default": default}
        yield f"- {json.dumps(entry)}\n"


if __name__ == "__main__":
    for path, text in wanted().items():
        path.write_text(text)
