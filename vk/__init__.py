"""A virtual kubelet that makes another cluster appear as a node."""

__version__ = "0.1.0"
