"""Carries TCP connections and UDP flows between this gateway's sockets and the link's streams."""

from vk.link.relay.refusal import Refused
from vk.link.relay.relay import Relay

__all__ = ["Refused", "Relay"]
