"""Which of a peering's two clusters is meant."""

from typing import Literal

PeeringRole = Literal["consumer", "provider"]


def flag_prefix(role: PeeringRole) -> str:
    """How the flags that choose that cluster begin, as in --remote-kubeconfig."""
    return "--remote-" if role == "provider" else "--"
