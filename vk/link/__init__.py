"""Links between the clusters: an HTTP upgrade, TLS inside it, and yamux in that.

One kind joins the two gateways. The other joins a private provider's agent to vk.
"""

from vk.link.failure import Failure
from vk.link.keys import Keys, generate_keys
from vk.link.links import Links
from vk.link.routes import Direct, ThroughApi

__all__ = ["Direct", "Failure", "Keys", "Links", "ThroughApi", "generate_keys"]
