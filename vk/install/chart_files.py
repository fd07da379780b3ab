"""Writes the parts of the charts that follow from the options and from `chart_values`.

Run it with `python -m`.
"""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vk.inputs import limits
from vk.inputs.files import in_units
from vk.install import chart_values, helm
from vk.kube.resources import Json
from vk.peering import config, layout
from vk.peering.option_kinds import Map, Option

# In a file that is partly written by hand, everything after the line with this text is replaced.
MARKER = "What follows is generated from vk/peering/config.py"
GENERATED = "Generated from vk/install/chart_values.py by `python -m vk.install.chart_files`."


def wanted() -> dict[Path, str]:
    """What each of the files should hold."""
    files = {}
    for name, lines in (("values.yaml", _values()),):
        path = helm.chart(layout.CHART) / name
        old = path.read_text()
        files[path] = old[: old.index("\n", old.index(MARKER)) + 1] + "".join(lines)
    for chart, schema in chart_values.SCHEMAS.items():
        files[helm.chart(chart) / "values.schema.json"] = _schema_file(schema)
        files[helm.chart(chart) / "templates/limits.yaml"] = "".join(_totals(chart))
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


def _schema_file(schema: Json) -> str:
    """The schema as JSON, with a line for each value."""
    document = {"$comment": GENERATED, **_for_helm(schema), "definitions": limits.DEFINITIONS}

    def block(entries: Json, indent: str) -> str:
        lines = [
            f'{indent}  "{key}": '
            + (block(each, "  ") if key in ("properties", "definitions") else json.dumps(each))
            for key, each in entries.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return block(document, "") + "\n"


def _for_helm(schema: Json) -> Json:
    """The same schema, arranged so that helm refuses a value past its limit in one short line.

    helm quotes a text that misses its pattern or an unknown key, and has a line for each bad item.
    So the form is checked only within the limits. Past them, a `const` that no such value equals
    makes helm print "value must be", followed by the limit in words.
    """
    if schema.get("additionalProperties") is False:
        fields = {name: _for_helm(each) for name, each in schema["properties"].items()}
        known = {"properties": {name: {} for name in fields}, "additionalProperties": False}
        return {"type": "object", **_within(limits.FIELDS, known), "properties": fields}
    return _within(schema, schema) if limits.describe(schema) else schema


def _within(sizes: Json, form: Json) -> Json:
    # helm reads 1e400 as text, which has to get the limit of a number too.
    condition = sizes if sizes.get("type") == "integer" else limits.only_limits(sizes)
    return {"if": condition, "then": form, "else": {"const": limits.describe(sizes)}}


def _totals(chart: str) -> Iterator[str]:
    """A template that checks the limits which a schema cannot express."""
    yield f"{{{{- /* {GENERATED} */ -}}}}\n"
    for total in chart_values.TOTALS[chart]:
        message = f"{total.name} are past their limit: {in_units(total.most)} in all. Give fewer."
        yield f"{{{{- if gt (len ({total.text})) {total.most} }}}}\n"
        yield f"{{{{- fail {json.dumps(message)} }}}}\n{{{{- end }}}}\n"


if __name__ == "__main__":
    for path, text in wanted().items():
        path.write_text(text)
