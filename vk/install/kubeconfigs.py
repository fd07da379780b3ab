"""The kubeconfigs and contexts that a command was given for the two clusters.

This machine remembers which ones led to each peering's provider, so a command that vk suggests
needs no flags for it. A cluster does not keep that record, since its users could then make vk read
a file of their choice and run its credential plugin.
"""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from vk.errors import VkError
from vk.identity.folders import state_home
from vk.inputs import files
from vk.kube import kubeconfig
from vk.kube.credentials import ClusterAccess

MAX_RECORD = 1 << 16  # Bytes. A record holds one path and one context's name.


@dataclass(frozen=True)
class Kubeconfigs:
    file: str | None
    context: str | None
    remote_file: str | None = None
    remote_context: str | None = None

    @property
    def names_consumer(self) -> bool:
        """Whether --kubeconfig or --context was given."""
        return bool(self.file or self.context)

    @property
    def names_provider(self) -> bool:
        """Whether --remote-kubeconfig or --remote-context was given."""
        return bool(self.remote_file or self.remote_context)

    def consumer(self) -> ClusterAccess:
        """Load the consumer's address and credentials from its kubeconfig."""
        return kubeconfig.load("consumer", self.file, self.context)

    def provider(self) -> ClusterAccess:
        """Load the provider's address and credentials from its kubeconfig."""
        return kubeconfig.load("provider", self.remote_file, self.remote_context)

    def ambiguity(self) -> str | None:
        """Say why the default consumer may be the wrong cluster, or return None if it is clear."""
        return kubeconfig.ambiguity(self.file, self.context)

    def require_one_named(self, hint: str = "") -> None:
        """Raise VkError if no flag names either cluster.

        On a k3s server the two defaults can differ, and would pick a provider by accident.
        """
        if not self.names_consumer and not self.names_provider:
            raise VkError(
                "the consumer and the provider are the same cluster, as neither is named. "
                f"Choose the provider with --remote-kubeconfig or --remote-context. {hint}".strip()
            )


def _record(name: str, consumer_id: str) -> Path:
    """Return the file in which this machine remembers the peering's provider."""
    return state_home() / "providers" / f"{name}-{Path(consumer_id).name}.json"


def remember_provider(
    name: str, consumer_id: str, kubeconfigs: Kubeconfigs, context: str | None
) -> None:
    """Record the provider's kubeconfig and the `context` in use, as the current one may change."""
    given = kubeconfigs.remote_file
    file = str(Path(given).expanduser().absolute()) if given else None
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write in.
        _record(name, consumer_id).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _record(name, consumer_id).write_text(json.dumps({"kubeconfig": file, "context": context}))


def recall_provider(name: str, consumer_id: str, kubeconfigs: Kubeconfigs) -> Kubeconfigs:
    """Return `kubeconfigs`, with the remembered provider if they name none."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError, VkError):
        if not kubeconfigs.names_provider:
            path = _record(name, consumer_id)
            known = json.loads(
                files.read_text(path, "record of the provider", MAX_RECORD, wait=False)
            )
            return dataclasses.replace(
                kubeconfigs, remote_file=known["kubeconfig"], remote_context=known["context"]
            )
    return kubeconfigs


def forget_provider(name: str, consumer_id: str) -> None:
    """Delete the local file that records the peering's provider, and its folder if empty."""
    with contextlib.suppress(OSError, RuntimeError):
        _record(name, consumer_id).unlink()
        _record(name, consumer_id).parent.rmdir()
