"""Where `vk run` keeps a node's keys by default."""

import hashlib
import os
from pathlib import Path

from vk.kube.credentials import ClusterAccess


def fingerprint(access: ClusterAccess) -> str:
    """Identifies a cluster without asking it. The CA counts, as many share 127.0.0.1:6443."""
    return hashlib.sha256(access.server.encode() + (access.ca or b"")).hexdigest()[:12]


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "vk")


def default_folder(name: str, consumer: ClusterAccess) -> Path:
    return state_home() / f"{name}-{fingerprint(consumer)}"
