"""Remembers on this machine which kubeconfig and context led to each peering's provider.

So a command that vk suggests needs no flags for it. It is not kept in a cluster, whose users could
then make vk read a file of their choice and run its credential plugin.
"""

import contextlib
import dataclasses
import json
from pathlib import Path

from vk.errors import VkError
from vk.identity.folders import state_home
from vk.inputs import files
from vk.install.kubeconfigs import Kubeconfigs

MAX_BYTES = 1 << 16  # A record holds one path and one context's name.


def _file(name: str, consumer_id: str) -> Path:
    return state_home() / "providers" / f"{name}-{Path(consumer_id).name}.json"


def remember(name: str, consumer_id: str, kubeconfigs: Kubeconfigs, context: str | None) -> None:
    """`context` is the one that was used, since the current one may change."""
    given = kubeconfigs.remote_file
    file = str(Path(given).expanduser().absolute()) if given else None
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write in.
        _file(name, consumer_id).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _file(name, consumer_id).write_text(json.dumps({"kubeconfig": file, "context": context}))


def recall(name: str, consumer_id: str, kubeconfigs: Kubeconfigs) -> Kubeconfigs:
    """`kubeconfigs`, with the remembered provider if they name none."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError, VkError):
        if not kubeconfigs.names_provider:
            path = _file(name, consumer_id)
            known = json.loads(
                files.read_text(path, "record of the provider", MAX_BYTES, wait=False)
            )
            return dataclasses.replace(
                kubeconfigs, remote_file=known["kubeconfig"], remote_context=known["context"]
            )
    return kubeconfigs


def forget(name: str, consumer_id: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        _file(name, consumer_id).unlink()
        _file(name, consumer_id).parent.rmdir()
