"""The table of limits in docs/reference.md, from the code. `python -m` on this rewrites it."""

from collections import defaultdict

import click

from tests.lab.options import ROOT
from vk.cli import limits as flag_limits
from vk.cli import vk
from vk.identity import store
from vk.inputs import documents, files, limits
from vk.install import chart_values, invitation
from vk.kube import credentials, kubeconfig, plugin

PAGE = ROOT / "docs/reference.md"
HEAD = "| What | Limit |\n|---|---|\n"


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
            named[limits.describe(leaf)][".".join(path)] = None
    named.pop("")
    return sorted((", ".join(f"`{n}`" for n in names), limit) for limit, names in named.items())


def _the_rest():
    size = files.in_units
    for total in chart_values.TOTALS["vk"]:
        yield (
            f"In all, {total.name.replace('podAnnotations', '`podAnnotations`')}",
            size(total.most),
        )
    yield "In all, a command's flags", size(limits.MAX_COMMAND_LINE)
    yield "Any other field of a Kubernetes object in a value", limits.describe(limits.FREE)
    yield "A values file", size(limits.MAX_VALUES)
    yield "An invitation file", size(invitation.MAX_BYTES)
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


def wanted():
    """The page with an up-to-date table."""
    before, _, rest = PAGE.read_text().partition(HEAD)
    rows = [*_flags_and_values(), *_the_rest()]
    table = "".join(f"| {what} | {limit.replace('at most ', '')} |\n" for what, limit in rows)
    return before + HEAD + table + rest[rest.index("\n\n") + 1 :]


if __name__ == "__main__":
    PAGE.write_text(wanted())
