"""Options that several commands share."""

import ipaddress
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from vk import names
from vk.errors import VkError

F = TypeVar("F", bound=Callable[..., Any])

MIN_LIFETIME = 600  # The least that the CSR API grants.
MAX_LIFETIME = 2**31 - 1


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def each(check: Callable[[str, str], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback that passes each given value, and the flag's name, through `check`."""

    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        if value is None or context.resilient_parsing:
            return value
        flag = parameter.opts[0]
        return tuple(check(v, flag) for v in value) if parameter.multiple else check(value, flag)

    return callback


def url(text: str, flag: str) -> str:
    from vk.kube.dial import check_url

    return check_url(text, flag)


def _tls_name(text: str, flag: str) -> str:
    from vk.kube.tls import check_name

    return text and check_name(text, flag)


def ip(text: str, flag: str) -> str:
    try:
        address = ipaddress.ip_address(text.strip().strip("[]"))
    except ValueError:
        raise VkError(f"{flag} {text!r} is not an IP address. Write it like 192.0.2.7.") from None
    return str(address)


def _secret(text: str, flag: str) -> tuple[str, str]:
    namespace, _, name = text.partition("/")
    if not name:
        raise VkError(f"{flag} {text!r} does not name a Secret. Write it as NAMESPACE/NAME.")
    return names.check_label(namespace, "namespace"), name


name = click.argument("name", callback=each(lambda text, _: names.check_name(text)))

consumer = together(
    click.option("--kubeconfig", metavar="FILE", help="The consumer's. Default: as in kubectl."),
    click.option("--context", metavar="NAME", help="The consumer's. Default: the current one."),
)
provider = together(
    click.option(
        "--remote-kubeconfig", metavar="FILE", help="The provider's. Default: as in kubectl."
    ),
    click.option(
        "--remote-context", metavar="NAME", help="The provider's. Default: the current one."
    ),
)
server = click.option(
    "--server",
    metavar="URL",
    callback=each(url),
    help="Where vk reaches the consumer's API, if not at the kubeconfig's address.",
)
offload = together(
    click.option(
        "--offload",
        metavar="NS[=REMOTE]",
        multiple=True,
        help="Let this namespace's pods run on the node, in the provider's namespace REMOTE or "
        "else NS-NAME. Repeatable. Default: the context's namespace.",
    ),
    click.option(
        "--pod-security",
        type=click.Choice(["privileged", "baseline", "restricted"]),
        help="The level of provider namespaces that vk makes. Default: baseline, or the "
        "provider's own default if that is stricter.",
    ),
)
node = together(
    click.option(
        "--node-ip",
        metavar="IP",
        callback=each(ip),
        help="The Node's address, which must lead to vk. Default: vk finds one, if it needs any.",
    ),
    click.option(
        "--node-label",
        "node_labels",
        metavar="KEY=VALUE",
        multiple=True,
        help="A label for the Node, such as its zone. Repeatable.",
    ),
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
supervisors = together(
    click.option(
        "--distro",
        type=click.Choice(names.DISTROS, case_sensitive=False),
        help="What the consumer runs. Default: read from its version.",
    ),
    click.option(
        "--supervisor",
        "supervisors",
        metavar="HOST:PORT",
        multiple=True,
        callback=each(url),
        help="A server's supervisor, instead of the discovered ones. Give it once for each server.",
    ),
    click.option(
        "--supervisor-tls-name",
        metavar="NAME",
        callback=each(_tls_name),
        help="The name to expect in the supervisors' certificates, instead of their addresses.",
    ),
)
lifetime = click.option(
    "--certificate-lifetime",
    metavar="SECONDS",
    type=click.IntRange(MIN_LIFETIME, MAX_LIFETIME),
    default=names.CERTIFICATE_LIFETIME,
    help="How long each certificate lasts. Default: 30 days.",
)
approve_serving = click.option(
    "--approve-serving/--no-approve-serving",
    default=True,
    help="Approve the node's own serving certificates (default), or leave that to the cluster.",
)
monitoring = together(
    click.option(
        "--metrics-port",
        metavar="N",
        type=click.IntRange(0, 65535),
        default=0,
        help="Serve /metrics, /livez and /readyz on this port. Default: off.",
    ),
    click.option(
        "--log-format", type=click.Choice(["text", "json"]), default="text", help="Default: text."
    ),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning"]),
        default="info",
        help="Default: info.",
    ),
)


def was_given(parameter: str) -> bool:
    source = click.get_current_context().get_parameter_source(parameter)
    return source is not click.core.ParameterSource.DEFAULT


def refuse_unnamed_provider(*choices: str | None) -> None:
    """On a k3s server the two defaults may differ, and pods must not go to a cluster by chance."""
    if not any(choices):
        raise VkError(
            "the consumer and the provider are the same cluster, as neither is named. "
            "Choose the provider with --remote-kubeconfig or --remote-context."
        )


def say(step: str) -> None:
    """Progress goes to standard error, which leaves standard output for the result."""
    click.echo(step, err=True)


image = click.option(
    "--image", metavar="REF", help="vk's image. Default: as before, or vk:VERSION."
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
    if folder and secret:
        raise VkError("--state-dir and --state-secret exclude each other. Give one.")
