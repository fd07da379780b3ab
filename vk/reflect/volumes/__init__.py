"""Persistent volumes, with --volumes.

Three objects make one volume. The consumer's `claim` is bound to a PersistentVolume, the `volume`,
which vk makes. The volume names the provider's claim, the `remote_claim`, which holds the data.
"""

from vk.reflect.volumes.claims import Claims

__all__ = ["Claims"]
