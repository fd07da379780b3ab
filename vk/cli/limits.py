"""Checks a command line against the limits of its flags, before any of it is parsed or quoted."""

import contextlib
import re
from collections.abc import Sequence

import click

from vk.errors import VkError
from vk.inputs import limits
from vk.inputs.files import in_units
from vk.inputs.limits import MAX_DNS_NAME, Schema, text
from vk.peering import config, names

_UNDECODED = re.compile("[\udc80-\udcff]")  # Python's stand-ins for bytes that are not text.
_PATH = text(limits.MAX_PATH)
_CONTEXT = text(1024)  # Clouds name a context after its account, region and cluster.

# The flags and arguments that are not a peering's options, and not a switch, a choice or a number.
OTHERS: dict[str, Schema] = {
    "NAME": text(names.MAX_NAME),
    "[NAME]": text(MAX_DNS_NAME),  # It may be a Liqo node's.
    "GUEST": text(names.MAX_NAME),
    "NS[=REMOTE]": limits.OFFLOAD["items"],
    "SERVER": text(limits.MAX_URL),
    "--addresses": text(2 * config.MAX_IP),
    "--allow": limits.items(limits.MAX_ENTRIES, text(400)),  # A taint has up to 392 characters.
    "--bind": config.DECLARED["node_ip"].schema,
    "--ca": text(limits.MAX_TRIED_CA),
    "--consumer-id": text(limits.MAX_LABEL),
    "--context": _CONTEXT,
    "--deny-egress": limits.items(limits.MAX_ENTRIES, text(49)),  # The longest IPv6 range.
    "--drop-binding": text(MAX_DNS_NAME),
    "--expires": text(10) | {"description": "a time of up to 30d"},
    "--image": limits.IMAGE,
    "--invitation": _PATH,
    "--kubeconfig": _PATH,
    "--namespace": text(limits.MAX_LABEL),
    "--node": text(MAX_DNS_NAME),
    "--offload": limits.OFFLOAD,
    "--output": _PATH,
    "--quota": limits.QUOTA,
    "--remote-context": _CONTEXT,
    "--remote-kubeconfig": _PATH,
    "--run-on": text(limits.MAX_LABEL),  # It is gone, and its error says what to give instead.
    "--request": _PATH,
    "--selector": limits.SELECTORS,
    "--state-dir": _PATH,
    "--state-secret": text(limits.MAX_LABEL + len("/") + MAX_DNS_NAME),
    "--tls-name": text(MAX_DNS_NAME),
    "--values": limits.items(limits.MAX_ENTRIES, _PATH),
}
_OPTIONS = {option.flag: option for option in config.DECLARED.values() if option.flag}
# The flags, such as --cpu, that each set one key of an option.
_KEYS = {
    f"--{key}": option.schema["properties"].get(key, option.schema["additionalProperties"])
    for option in _OPTIONS.values()
    for key in option.key_flags
}


def name_of(parameter: click.Parameter) -> str:
    """Return a flag's long spelling, or an argument's as the usage line has it."""
    if isinstance(parameter, click.Option):
        return max(parameter.opts, key=len)
    name = parameter.human_readable_name
    return name if parameter.required else f"[{name}]"


def limit_of(parameter: click.Parameter) -> Schema | None:
    """Return the parameter's limits, or None if nobody has declared any."""
    kind, name = parameter.type, name_of(parameter)
    if isinstance(kind, click.Choice | click.types.BoolParamType):
        return {}
    if isinstance(kind, click.IntRange) and kind.min is not None and kind.max is not None:
        return limits.whole(int(kind.min), int(kind.max))
    return _OPTIONS[name].schema if name in _OPTIONS else (_KEYS | OTHERS).get(name)


def check(command: click.Command, arguments: Sequence[str]) -> None:
    """Raise VkError, or BadParameter for a number, if the arguments are past a limit."""
    with contextlib.suppress(click.NoSuchOption, click.BadOptionUsage, click.BadArgumentUsage):
        given, rest, _ = command.make_parser(click.Context(command)).parse_args(list(arguments))
        for parameter in command.params:
            if isinstance(value := given.get(parameter.name or ""), str | list):
                _check_parameter(parameter, value)
        if isinstance(command, click.Group) and rest and rest[0] in command.commands:
            check(command.commands[rest[0]], rest[1:])
    if sum(map(len, arguments)) > limits.MAX_COMMAND_LINE:
        most = in_units(limits.MAX_COMMAND_LINE)
        raise VkError(f"the flags are past their limit: {most} in all. Give fewer.")


def _check_parameter(parameter: click.Parameter, given: str | list[str]) -> None:
    name, schema = name_of(parameter), limit_of(parameter)
    if not schema:
        return
    if schema.get("type") == "integer":
        try:
            int(str(given))  # click states the range only for what is a number.
        except ValueError:
            raise click.BadParameter(f"give {limits.describe(schema)}.", param=parameter) from None
        return
    is_path = _PATH in (schema, schema.get("items"))
    if not is_path and _UNDECODED.search("".join(given)):
        raise VkError(f"{name.strip('[]')} is not UTF-8 text. Type it again.")
    value: object = given
    if option := _OPTIONS.get(name):
        value = option.as_value(given)
    elif schema.get("type") == "object":
        value = dict(each.partition("=")[::2] for each in given)
    limits.check(schema, value, name.strip("[]"))
