"""Where `vk run` keeps a node's keys by default."""

import hashlib
import os
from pathlib import Path

from vk.kube.credentials import ClusterAccess


def fingerprint(access: ClusterAccess) -> str:
    """Return a short hash that identifies a cluster without a request.

    The CA is part of the hash, as many clusters have the address 127.0.0.1:6443.
    """
    return hashlib.sha256(access.server.encode() + (access.ca or b"")).hexdigest()[:12]


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "vk")


def default_folder(name: str, consumer: ClusterAccess) -> Path:
    return state_home() / f"{name}-{fingerprint(consumer)}"
