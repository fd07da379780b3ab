"""The kubeconfigs and contexts that a command was given for the two clusters."""

from dataclasses import dataclass

from vk.errors import VkError
from vk.kube import kubeconfig
from vk.kube.credentials import ClusterAccess


@dataclass(frozen=True)
class Kubeconfigs:
    file: str | None
    context: str | None
    remote_file: str | None = None
    remote_context: str | None = None

    @property
    def names_consumer(self) -> bool:
        return bool(self.file or self.context)

    @property
    def names_provider(self) -> bool:
        return bool(self.remote_file or self.remote_context)

    def consumer(self) -> ClusterAccess:
        return kubeconfig.load("consumer", self.file, self.context)

    def provider(self) -> ClusterAccess:
        return kubeconfig.load("provider", self.remote_file, self.remote_context)

    def ambiguity(self) -> str | None:
        """Why the default consumer may not be the cluster that the user means, if it may not."""
        return kubeconfig.ambiguity(self.file, self.context)

    def require_one_named(self, hint: str = "") -> None:
        """On a k3s server the two defaults can differ, and would make a provider by accident."""
        if not self.names_consumer and not self.names_provider:
            raise VkError(
                "the consumer and the provider are the same cluster, as neither is named. "
                f"Choose the provider with --remote-kubeconfig or --remote-context. {hint}".strip()
            )
