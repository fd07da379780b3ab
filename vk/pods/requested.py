"""Sums the requests of the pods that have a copy, which the provider's quotas already count."""

from collections import Counter, defaultdict

from vk.copies.view import View
from vk.kube.cache import key_of
from vk.kube.resources import Json
from vk.kube.status import finished
from vk.node.usage import pod_requests


class Requested:
    def __init__(self, view: View) -> None:
        self._view = view
        self._sums: dict[str, Counter[str]] | None = None
        view.pods.listen(self._forget)
        view.copies.listen(self._forget)

    def by_namespace(self) -> dict[str, Counter[str]]:
        """Return the requests of the pods with an unfinished copy, by provider namespace."""
        if self._sums is None:
            self._sums = defaultdict(Counter)
            # The pod's own requests, as the consumer counts them. The provider may add defaults.
            for pod in self._view.pods.values():
                if (copy := self._view.cached_copy(pod)) and not finished(copy):
                    self._sums[key_of(copy)[0]].update(pod_requests(pod["spec"]))
        return self._sums

    def _forget(self, old: Json | None, new: Json | None) -> None:
        """Drop the cached sums, so that the next call of `by_namespace` adds them up again."""
        self._sums = None
