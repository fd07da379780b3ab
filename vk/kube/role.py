"""Which of a peering's two clusters is meant."""

from typing import Literal

PeeringRole = Literal["consumer", "provider"]


def flag_prefix(role: PeeringRole) -> str:
    """Return the prefix of the flags that choose this cluster, as in --remote-kubeconfig."""
    return "--remote-" if role == "provider" else "--"
