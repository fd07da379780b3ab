"""The links between two clusters' gateways: an HTTP upgrade, TLS inside it, and yamux in that."""

from vk.gateway.link.failure import Failure
from vk.gateway.link.keys import Keys, generate_keys
from vk.gateway.link.links import Links
from vk.gateway.link.routes import Direct, ThroughApi

__all__ = ["Direct", "Failure", "Keys", "Links", "ThroughApi", "generate_keys"]
