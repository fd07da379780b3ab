"""The flags that several commands share, among them those of a peering's options."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from vk.cli import suggestions
from vk.errors import PeeringRole, VkError
from vk.peering import config, names

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Combine several decorators into one."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def each(check: Callable[[str, str], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """Return a callback that passes each given value, and the flag's name, through `check`."""

    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        if value is None or context.resilient_parsing:
            return value
        flag = parameter.opts[0]
        return tuple(check(v, flag) for v in value) if parameter.multiple else check(value, flag)

    return callback


def declared(*fields: str, negatable: bool = False) -> Callable[[F], F]:
    """Add the flags of these fields of `Options`. The command gets each under the field's name.

    A switch gets a `--no-` flag if it is on by default, or `negatable`.
    """
    return together(*(flag for name in fields for flag in _flags(name, negatable=negatable)))


def peering(*, for_run: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add the flags of a peering's options. The command gets `given`, the fields that they set."""
    fields = [
        n for n, each in config.DECLARED.items() if each.flag and (for_run or not each.run_only)
    ]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_given(**parameters: Any) -> Any:
            source = click.get_current_context().get_parameter_source
            given = {}
            for name in fields:
                value, option = parameters.pop(name), config.DECLARED[name]
                if source(name) is not ParameterSource.DEFAULT:
                    given[name] = value
                if pairs := [pair for key in option.key_flags if (pair := parameters.pop(key))]:
                    pairs += map("=".join, value.items())
                    given[name] = option.parse(pairs, option.flag)
            return command(given=given, **parameters)

        return declared(*fields, negatable=not for_run)(with_given)

    return decorate


def _flags(name: str, *, negatable: bool) -> list[Callable[[F], F]]:
    """Build the click options for the field `name` of `Options`."""
    option, default = config.DECLARED[name], getattr(config.DEFAULTS, name)
    spelling, schema = option.flag, option.schema
    settings: dict[str, Any] = {"metavar": option.metavar, "help": option.help}
    if option.repeats:
        settings["multiple"] = True
    elif default is not None:
        settings["default"] = default
    if schema.get("type") == "boolean":
        settings["is_flag"] = True
        spelling += f"/--no-{option.flag[2:]}" if default or negatable else ""
    elif schema.get("type") == "integer":
        settings["type"] = click.IntRange(schema["minimum"], schema["maximum"])
    elif "enum" in schema:
        settings["type"] = click.Choice(schema["enum"], case_sensitive=False)

    def parse(context: click.Context, _: click.Parameter, value: Any) -> Any:
        unparsed = value is None or context.resilient_parsing
        return value if unparsed else option.parse(value, option.flag)

    def as_pair(value: str, flag: str) -> str:
        pair = f"{flag[2:]}={value}"
        option.parse([pair], flag)
        return pair

    key_flags: list[Callable[[F], F]] = [
        click.option(f"--{key}", metavar=metavar, help=text, callback=each(as_pair))
        for key, (metavar, text) in option.key_flags.items()
    ]
    return [*key_flags, click.option(spelling, name, callback=parse, **settings)]


def _secret(text: str, flag: str) -> tuple[str, str]:
    """Split NAMESPACE/NAME. Raises VkError."""
    namespace, _, name = text.partition("/")
    if not name:
        raise VkError(f"{flag} {text!r} does not name a Secret. Write it as NAMESPACE/NAME.")
    return names.check_label(namespace, "namespace"), name


name = click.argument(
    "name",
    callback=each(lambda text, _: names.check_name(text)),
    shell_complete=suggestions.peerings,
)

any_node = click.argument("name", required=False, shell_complete=suggestions.virtual_nodes)

guest = click.argument("guest", callback=each(names.check_guest), shell_complete=suggestions.guests)


def _cluster(prefix: str, whose: PeeringRole) -> Callable[[F], F]:
    """Add the kubeconfig and context flags of one cluster."""

    def record(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        """Note the flag's value in click's context, for the commands that vk suggests."""
        if value:
            context.ensure_object(dict)[parameter.opts[0]] = value  # For `output.pastable`.
        return value

    flags = (
        ("kubeconfig", "FILE", "as in kubectl", suggestions.files),
        ("context", "NAME", "the current one", suggestions.contexts(whose)),
    )
    return together(
        *(
            click.option(
                prefix + flag,
                metavar=metavar,
                callback=record,
                shell_complete=suggest,
                help=f"The {whose}'s. Default: {default}.",
            )
            for flag, metavar, default, suggest in flags
        )
    )


def consumer(command: F) -> F:
    """Add --kubeconfig and --context."""
    return _cluster("--", "consumer")(command)


def provider(command: F) -> F:
    """Add --remote-kubeconfig and --remote-context."""
    return _cluster("--remote-", "provider")(command)


offload = click.option(
    "--offload",
    metavar="NS[=REMOTE]",
    multiple=True,
    shell_complete=suggestions.namespaces,
    help="Let this namespace's pods run on the node, in the provider's namespace REMOTE or "
    "else NS-NAME. Repeatable. Default: the context's namespace.",
)
state = together(
    click.option(
        "--state-dir",
        metavar="DIR",
        type=click.Path(path_type=Path, readable=False),
        help="Where the node's keys are kept. Default: a folder in ~/.local/state/vk.",
    ),
    click.option(
        "--state-secret",
        metavar="NS/NAME",
        callback=each(_secret),
        help="Keep them in this Secret instead, as the chart does.",
    ),
)
metrics_port = click.option(
    "--metrics-port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=0,
    help="Serve /metrics, /livez and /readyz on this port. Default: off.",
)


def both_clusters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags that choose the two clusters. The command gets them as `kubeconfigs`."""

    @functools.wraps(command)
    def with_kubeconfigs(**parameters: Any) -> Any:
        from vk.install.kubeconfigs import Kubeconfigs

        flags = ("kubeconfig", "context", "remote_kubeconfig", "remote_context")
        return command(kubeconfigs=Kubeconfigs(*map(parameters.pop, flags)), **parameters)

    return consumer(provider(with_kubeconfigs))


image = click.option(
    "--image", metavar="REF", help="vk's image. Default: as before, or this release's."
)
chart_values = click.option(
    "--values",
    "-f",
    "files",
    metavar="FILE",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    help="More values for the chart, such as pull secrets or replicas. Repeatable.",
)


def check_state(folder: Path | None, secret: tuple[str, str] | None) -> None:
    """Raise VkError if both --state-dir and --state-secret are given."""
    if folder and secret:
        raise VkError("--state-dir and --state-secret exclude each other. Give one.")
