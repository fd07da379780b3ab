"""Running a kubeconfig's `exec` command, as client.authentication.k8s.io describes."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable

from vk.inputs.files import in_units
from vk.kube.resources import Json

__all__ = ["PluginFailed", "run"]

DEADLINE = 20.0  # A cloud's CLI takes a few seconds.
SIGN_IN_DEADLINE = 300.0  # For a person at a terminal, who may be sent to a browser.
START_DEADLINE = 5.0
PIPE_GRACE = 1.0  # How long the pipes of a plugin that has exited may stay open.
MAX_OUTPUT = 1 << 20  # A credential has some kilobytes.
MAX_CAUSE = 500
STDOUT, STDERR = 1, 2

_CLUSTER_FIELDS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)
_EXTENSION = "client.authentication.k8s.io/exec"
_SECRET_NAME = r"(?:token|secret|password|key)"
_LOOKS_SECRET = re.compile(
    r"(?s:-----BEGIN.*?(?:-----END[^\n]*|\Z))"
    rf"|(?P<label>bearer |basic |{_SECRET_NAME}\w*(?:=|\": *\"|: *(?=\S*\d)))[^\s\"]+"
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|[\w+=-]{32,}"
    r"|(?=[\w+=-]*\d)[\w+=-]{16,}",
    re.IGNORECASE,
)


class PluginFailed(Exception):
    """The plugin gave no credential. The message is the cause, with secrets removed."""


async def run(config: Json, cluster: Json, *, may_prompt: bool) -> Json:
    """Run the plugin, and return its ExecCredential's `status` or raise PluginFailed.

    With `may_prompt`, the plugin gets vk's terminal, if there is one.
    """
    attended = may_prompt and sys.stdin is not None and sys.stdin.isatty()
    interactive = attended and config.get("interactiveMode") != "Never"
    try:
        command = [str(config["command"]), *map(str, config.get("args") or [])]
        env = {str(each["name"]): str(each["value"]) for each in config.get("env") or []}
        request = json.dumps(_request(config, cluster, interactive), default=str)
    except (KeyError, TypeError, AttributeError):
        raise PluginFailed("its command, args or env in the kubeconfig are malformed") from None
    try:
        # If the loop shuts down during this call, asyncio waits for pipes that it never connects.
        async with asyncio.timeout(START_DEADLINE):
            process, output = await asyncio.get_running_loop().subprocess_exec(
                _Output,
                *command,
                env={**os.environ, **env, "KUBERNETES_EXEC_INFO": request},
                stdin=None if interactive else subprocess.DEVNULL,
                stderr=None if attended else subprocess.PIPE,
                start_new_session=not attended,  # So that its children can be killed with it.
            )
    except TimeoutError:
        raise PluginFailed("it did not start in time") from None
    except (OSError, ValueError) as error:
        raise PluginFailed(f"it cannot be run ({getattr(error, 'strerror', error)})") from None
    deadline = SIGN_IN_DEADLINE if attended else DEADLINE
    try:
        ends = [output.exited, output.overflowed]
        await asyncio.wait(ends, timeout=deadline, return_when=asyncio.FIRST_COMPLETED)
        if output.exited.done():
            # An agent that the plugin started may keep the pipes open for good.
            await asyncio.wait([output.closed], timeout=PIPE_GRACE)
        code = process.get_returncode()
    finally:
        if not output.exited.done():
            with contextlib.suppress(OSError):
                (os.kill if attended else os.killpg)(process.get_pid(), signal.SIGKILL)
            await asyncio.wait([output.exited], timeout=PIPE_GRACE)
        process.close()
    if output.overflowed.done():
        raise PluginFailed(f"it printed more than {in_units(MAX_OUTPUT)}")
    if code == 0:
        return _status(bytes(output.data[STDOUT]))
    secrets = [value for name, value in env.items() if re.search(_SECRET_NAME, name, re.IGNORECASE)]
    secrets += re.findall(r'"token"\s*:\s*"([^"]+)', output.data[STDOUT].decode(errors="replace"))
    stderr = redact(output.data[STDERR].decode(errors="replace"), secrets)
    cause = f"it gave no answer in {deadline:g} s" if code is None else f"it exited with {code}"
    raise PluginFailed(f"{cause}: {stderr}" if stderr else cause)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Return the end of `text` on one line, with `secrets` and whatever looks like one masked."""
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    words = [word if len(word) < MAX_CAUSE else "***" for word in text.split(" ")]
    text = _LOOKS_SECRET.sub(lambda found: f"{found['label'] or ''}***", " ".join(words))
    return "".join(filter(str.isprintable, " ".join(text.split())))[-MAX_CAUSE:].rstrip(".")


def _request(config: Json, cluster: Json, interactive: bool) -> Json:
    """Build the ExecCredential that the plugin is given as its input."""
    spec: Json = {"interactive": interactive}
    if config.get("provideClusterInfo"):
        spec["cluster"] = {name: cluster[name] for name in _CLUSTER_FIELDS if name in cluster}
        for extension in cluster.get("extensions") or []:
            if extension.get("name") == _EXTENSION:
                spec["cluster"]["config"] = extension.get("extension")
    return {"apiVersion": config.get("apiVersion"), "kind": "ExecCredential", "spec": spec}


def _status(answer: bytes) -> Json:
    """Return the `status` of the ExecCredential that the plugin printed. Raises PluginFailed."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        if isinstance(status := json.loads(answer)["status"], dict):
            return status
    raise PluginFailed("what it printed is not an ExecCredential in JSON")


class _Output(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.data = {STDOUT: bytearray(), STDERR: bytearray()}
        self.exited: asyncio.Future[None] = loop.create_future()
        self.overflowed: asyncio.Future[None] = loop.create_future()  # Stdout passed MAX_OUTPUT.
        self.closed: asyncio.Future[None] = loop.create_future()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.data[fd]) <= MAX_OUTPUT:
            self.data[fd] += data
            if fd == STDOUT and len(self.data[fd]) > MAX_OUTPUT:
                self.overflowed.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
