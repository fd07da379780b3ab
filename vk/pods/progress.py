"""What one replica remembers of a pod between two reconciles."""

import time
from dataclasses import dataclass, field

from vk.kube.backoff import Backoff
from vk.kube.cache import Key
from vk.kube.resources import Json

FIRST_RETRY = 0.5
LONGEST_RETRY = 10.0


@dataclass(slots=True)
class Progress:
    """What this replica has seen and done for one pod. Losing it costs only requests and detail."""

    key: Key
    since: float = field(default_factory=time.monotonic)
    # `Cache.lists` when the gate was lifted. After a new list, a restore may have put it back.
    ungated: int | None = None
    released: int | None = None  # Likewise, when the pod's deletion was completed.
    resumed: bool = False  # This replica made the copy, or has called `Copier.resume`.
    interrupted: bool | None = None  # Whether a deletion ended the copy's work, once that is known.
    last: Json | None = None  # The copy's final state.
    refused: dict[str, str] | None = None  # Ephemeral containers, with the provider's reason.
    gate_refusal: str = ""  # The provider's first reason for not lifting the gate.
    first_refusal: float = 0.0  # When the consumer first refused a request for the pod's start.
    refused_until: float = 0.0  # After a refusal, no copy is tried before this.
    retry: Backoff | None = None

    def next_retry(self) -> float:
        """Return the seconds to wait before the pod's next retry, and lengthen the backoff."""
        self.retry = self.retry or Backoff(FIRST_RETRY, LONGEST_RETRY)
        return self.retry.next()
