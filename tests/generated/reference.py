"""The parts of docs/reference that stand between `<!-- generated: NAME -->` and `<!-- end -->`."""

import ast
import inspect
import json
import re
from collections import defaultdict

import click

from tests.generated import chart
from tests.install.rendering import render
from tests.lab.options import ROOT
from vk.cli import SUMMARIES, vk
from vk.cli import limits as flag_limits
from vk.diagnose.conditions import Seen
from vk.errors import Reason
from vk.identity import store
from vk.inputs import documents, files, limits
from vk.install import chart_values, guests, handout
from vk.kube import credentials, kubeconfig, plugin
from vk.peering import dynamic
from vk.peering.conditions import Type
from vk.peering.rights import chart_folder

PAGES = sorted((ROOT / "docs/reference").glob("*.md"))
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def commands(group=vk, path=()):
    """Yield each command with the words that name it."""
    for name in sorted(group.commands):
        _, command, _ = group.resolve_command(click.Context(group), [name])
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield (*path, name), command


def parameters():
    """Yield each command's words with each of its flags and arguments."""
    return ((words, each) for words, command in commands() for each in command.params)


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


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    escaped = ([cell.replace("|", "\\|") for cell in cells] for cells in lines)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in escaped)


def _values(values):
    rows = [(f"`{path}`", default, text) for path, default, text in _value_rows(values)]
    return _table(("Value", "Default", "Meaning"), rows)


def _hook():
    return f"```yaml\n{(ROOT / 'charts/vk-liqo/values.yaml').read_text()}```\n"


def _limits():
    limited = [*_flags_and_values(), *_the_rest()]
    return _table(
        ("What", "Limit"), [(what, most.replace("at most ", "")) for what, most in limited]
    )


def _flag(option):
    names = ", ".join([*option.opts, *option.secondary_opts])
    value = option.metavar or "|".join(getattr(option.type, "choices", ()))
    return f"`{names} {value}`" if value else f"`{names}`"


def _commands():
    sections = []
    for words, command in commands():
        if not SUMMARIES[words[0]]:  # Only the charts run it.
            continue
        usage = [flag_limits.name_of(each) for each in command.params if not _is_flag(each)]
        sections.append(f"## `vk {' '.join([*words, *usage])}`\n")
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            verbatim = paragraph.removeprefix("\b\n")
            sections.append(
                f"{paragraph}\n" if verbatim == paragraph else f"```\n{verbatim}\n```\n"
            )
        flags = [each for each in command.params if _is_flag(each) and not each.hidden]
        if flags:
            rows = [(_flag(each), each.help or "") for each in flags]
            sections.append(_table(("Flag", "Meaning"), rows))
    return "\n".join(sections)


def _is_flag(parameter):
    return isinstance(parameter, click.Option)


def calls(*functions):
    """Yield the name and the arguments of each call to one of these in vk's source."""
    for path in (ROOT / "vk").rglob("*.py"):
        source = path.read_text()
        if not any(f"{each}(" in source for each in functions):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and node.args:
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
                if name in functions:
                    yield name, node.args


def _metrics():
    rows = []
    for kind, arguments in calls("Counter", "Gauge", "Histogram"):
        if len(arguments) > 1:  # Not a collections.Counter.
            name, meaning, labels, *_ = [*map(ast.literal_eval, arguments), ()]
            rows.append((f"`{name}`", kind, ", ".join(f"`{each}`" for each in labels), meaning))
    return _table(("Metric", "Type", "Labels", "Meaning"), sorted(rows))


def _members(heads, *enums):
    """A table of the enums' values, each with the comment on its line."""
    rows = []
    for enum in enums:
        comments = dict(re.findall(r'= "(\w+)"  # (.*)', inspect.getsource(enum)))
        missing = [each.value for each in enum if each.value not in comments]
        assert not missing, f"give {missing} a comment in {enum.__module__}"
        rows += [(f"`{each.value}`", comments[each.value]) for each in enum]
    return _table(heads, rows)


def _role_rows(roles):
    for role in roles:
        name = f"{role['kind']} `{role['metadata']['name']}`"
        for rule in role["rules"]:
            resources = ", ".join(
                f"`{resource}`" + (f" ({group})" if group else "")
                for group in rule["apiGroups"]
                for resource in rule["resources"]
            )
            names = ", ".join(f"`{each}`" for each in rule.get("resourceNames", ()))
            yield name, ", ".join(rule["verbs"]), resources, names
            name = ""


def _roles():
    every = {"network": True, "podIps": True, "volumes": True, "dynamicNamespaces": 1}
    every |= {"place": {"default": "always"}, "remoteServer": "https://provider"}
    releases = {
        "The consumer": every,
        "The provider": every | {"side": "provider"},
        "The Liqo hook": {"chart": chart_folder("vk-liqo"), "base": {"image": "vk:1"}},
    }
    heads = "Role", "Verbs", "Resources", "Only those named"
    return "\n".join(
        f"## {title}\n\n{_table(heads, _role_rows(render('Role', 'ClusterRole', **given)))}"
        for title, given in releases.items()
    )


PARTS = {
    "commands": _commands,
    "release": lambda: _values(chart_values.RELEASE),
    "options": lambda: _table(
        ("Value", "Flag", "Default", "Replaces pods in", "Meaning"), _option_rows()
    ),
    "pods": lambda: _values([*chart_values.PODS, *chart_values.OTHERS]),
    "hook": _hook,
    "limits": _limits,
    "metrics": _metrics,
    "conditions": lambda: _members(("Type", "True when"), Seen, Type),
    "namespaces": lambda: _members(("State", "Meaning"), dynamic.State),
    "guests": lambda: _members(("State in `vk invitations`", "Meaning"), guests.State),
    "errors": lambda: _members(("Reason", "Meaning"), Reason),
    "roles": _roles,
}


def wanted(page):
    """The page's text, with its generated parts up to date."""
    return GENERATED.sub(lambda found: f"{found[1]}\n{PARTS[found[2]]()}\n", page.read_text())
