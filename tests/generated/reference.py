"""The tables of values and of limits in docs/reference.md."""

import json
from collections import defaultdict

import click

from tests.generated import chart
from tests.lab.options import ROOT
from vk.cli import limits as flag_limits
from vk.cli import vk
from vk.identity import store
from vk.inputs import documents, files, limits
from vk.install import chart_values, handout
from vk.kube import credentials, kubeconfig, plugin

PAGE = ROOT / "docs/reference.md"


def parameters(group=vk, path=()):
    """Yield each command's words with each of its flags and arguments."""
    for name in group.commands:
        _, command, _ = group.resolve_command(click.Context(group), [name])
        if isinstance(command, click.Group):
            yield from parameters(command, (*path, name))
        else:
            yield from (((*path, name), each) for each in command.params)


def chart_leaves(schema, path=()):
    """Yield the path and the schema of each value that is not just a group of others."""
    if schema.get("additionalProperties") is not False:
        yield path, schema
        return
    for name, inner in schema["properties"].items():
        yield from chart_leaves(inner, (*path, name))


def _flags_and_values():
    named = defaultdict(dict)
    for _, parameter in parameters():
        limit = limits.describe(flag_limits.limit_of(parameter) or {})
        named[limit][flag_limits.name_of(parameter)] = None
    for schema in chart_values.SCHEMAS.values():
        for path, leaf in chart_leaves(schema):
            if path != ("webhook",):
                named[limits.describe(leaf)][".".join(path)] = None
    named.pop("")
    return sorted((", ".join(f"`{n}`" for n in names), limit) for limit, names in named.items())


def _the_rest():
    size = files.in_units
    for name, _, most in chart.TOTALS["vk"]:
        yield f"In all, {name.replace('podAnnotations', '`podAnnotations`')}", size(most)
    yield "In all, a command's flags", size(limits.MAX_COMMAND_LINE)
    yield "Any other field of a Kubernetes object in a value", limits.describe(limits.FREE)
    yield "A values file", size(limits.MAX_VALUES)
    yield "An invitation or request file", size(handout.MAX_BYTES)
    yield "A kubeconfig", f"{size(kubeconfig.MAX_BYTES)}, and {kubeconfig.MAX_FILES:,} in a list"
    yield (
        "The YAML or JSON of a kubeconfig or a values file",
        f"{documents.MAX_DEPTH} levels and {documents.MAX_NODES:,} keys and values. These and the "
        "file's size count with its aliases written out",
    )
    yield "A CA, certificate or key, in a kubeconfig or a file", size(kubeconfig.MAX_PEM)
    yield "A token, from a kubeconfig, a file or a plugin", size(credentials.MAX_TOKEN)
    yield "A kubeconfig's `as-groups`", limits.describe(kubeconfig.GROUPS)
    yield "A kubeconfig's names, addresses and paths", f"{kubeconfig.MAX_FIELD:,} characters"
    yield (
        "A credential plugin",
        f"{size(plugin.MAX_OUTPUT)} of output, and {plugin.DEADLINE:g} s, or "
        f"{plugin.SIGN_IN_DEADLINE:g} s at a terminal",
    )
    yield "A state file", f"{size(store.MAX_FILE)}. A larger one counts as damaged"
    yield (
        "A pipe in place of a file",
        f"{files.PIPE_WAIT} s, or {files.ATTENDED_PIPE_WAIT} s at a terminal. A token file or a "
        "state file cannot be a pipe",
    )
    yield (
        "A pod's annotations `vk/node-selector` and `vk/tolerations`",
        f"{limits.MAX_ENTRIES} items each. A pod with more is held",
    )


def _value_rows(values):
    for path, _, default, text in chart.grouped(values):
        if not path.startswith("invitation."):  # A guest's terms have a page of their own.
            shown = (
                "" if default in (None, "", [], {}) else f"`{json.dumps(default)}`".replace('"', "")
            )
            yield path, shown, text


def _option_rows():
    for path, default, text in _value_rows(chart_values.OPTIONS):
        option, flags = chart.option_at(path), ", ".join(f"`{f}`" for f in chart.flags_of(path))
        replaces = "" if option.live else "both" if option.in_provider else "consumer"
        yield f"`{path}`", flags, default, replaces, text


def _with_table(page, after, heads, rows):
    """Replace the first table after the heading `after`."""
    start = page.index("\n|", page.index(f"{after}\n")) + 1
    lines = [heads, ["---"] * len(heads), *rows]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return page[:start] + table + page[page.index("\n\n", start) + 1 :]


def wanted():
    """The page with up-to-date tables."""
    page, heads = PAGE.read_text(), ("Value", "Default", "Meaning")
    pods = [*chart_values.PODS, *chart_values.OTHERS]
    for heading, values in (("### The release", chart_values.RELEASE), ("### The pods", pods)):
        rows = [(f"`{path}`", default, text) for path, default, text in _value_rows(values)]
        page = _with_table(page, heading, heads, rows)
    heads = ("Value", "Flag", "Default", "Replaces pods in", "Meaning")
    page = _with_table(page, "### The peering's options", heads, _option_rows())
    limited = [*_flags_and_values(), *_the_rest()]
    rows = [(what, limit.replace("at most ", "")) for what, limit in limited]
    return _with_table(page, "## Limits", ("What", "Limit"), rows)
