"""Copies what pods need to the provider, one file a kind. `kind.py` has the contract."""

from vk.reflect.budgets import Budgets
from vk.reflect.config import Config
from vk.reflect.kind import Context, Kind
from vk.reflect.names import Names
from vk.reflect.policies import Policies
from vk.reflect.services import Services
from vk.reflect.slices import Slices
from vk.reflect.tokens import Tokens
from vk.reflect.volumes import Claims

__all__ = ["KINDS", "Claims", "Context", "Kind"]

# In the order in which they are built, and provided for a new pod.
KINDS: tuple[type[Kind], ...] = (Names, Config, Tokens, Services, Slices, Budgets, Policies)
