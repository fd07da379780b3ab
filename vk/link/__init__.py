"""The links between two clusters' gateways: an HTTP upgrade, TLS inside it, and yamux in that."""

from vk.link.failure import Failure
from vk.link.keys import Keys, generate_keys
from vk.link.links import Links
from vk.link.routes import Direct, ThroughApi

__all__ = ["Direct", "Failure", "Keys", "Links", "ThroughApi", "generate_keys"]
