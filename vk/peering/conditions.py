"""The list of conditions, in which each part of a peering says whether it works.

vk publishes its list in the report on its Node, and the agent in the ConfigMap `vk-NAME-status`.
`vk status`, `vk doctor` and the waits of the other commands all read those lists.
"""

import logging
from enum import StrEnum

import msgspec

log = logging.getLogger(__name__)


class Type(StrEnum):
    """What a condition is about. A part that a peering does not use has no condition."""

    OPTIONS = "OptionsValid"  # The release's options can be read.
    CREDENTIAL = "CredentialValid"  # vk has a credential for the provider, and renews it.
    GRANTS = "GrantsReady"  # Each offloaded namespace that exists has its RoleBindings.
    WEBHOOK = "WebhookReady"  # The API server has the certificate that vk's webhook serves.
    LINK_KEYS = "LinkKeysReady"  # Both gateways have their keys, and one a token to dial with.
    API_LINK = "ApiLinkReady"  # With --dial-from provider: the agent has dialled vk.
    AGENT = "AgentReady"  # The agent runs, and reports no condition that fails.
    NAMESPACES = "NamespacesReady"  # The agent has given each namespace its limits and grants.
    DYNAMIC = "DynamicNamespacesReady"  # vk gets counterparts for the labelled namespaces.
    JOIN = "JoinReady"  # The Secret vk-NAME-join is ready to be copied, or has been used.


class Condition(msgspec.Struct, frozen=True):
    type: str  # A `Type`. It is text, so that the conditions of a later vk are shown too.
    ok: bool
    reason: str = ""  # In CamelCase, for programs.
    message: str = ""  # What is wrong, as a clause with no full stop.
    remedy: str = ""  # What to do about it, as a sentence.
    # True if vk is at work on it. A command then waits, where it would otherwise soon fail.
    progressing: bool = False


class Conditions:
    """The conditions of one process. A failure is logged when it starts, changes and ends."""

    def __init__(self) -> None:
        self._by_type: dict[str, Condition] = {}

    def all(self) -> list[Condition]:
        return [self._by_type[each] for each in sorted(self._by_type)]

    def ok(self, type: Type, reason: str = "", message: str = "") -> None:
        self.set(Condition(type, True, reason, message))

    def waiting(self, type: Type, reason: str, message: str, remedy: str = "") -> None:
        """Set the condition to false but progressing, as it should come true by itself."""
        self.set(Condition(type, False, reason, message, remedy, progressing=True))

    def failed(self, type: Type, reason: str, message: str, remedy: str) -> None:
        """Set the condition to false and not progressing, with its remedy."""
        self.set(Condition(type, False, reason, message, remedy))

    def remove(self, type: Type) -> None:
        self._by_type.pop(type, None)

    def set(self, new: Condition) -> None:
        """Replace the condition of this type, and log a failure that starts, changes or ends."""
        old = self._by_type.get(new.type)
        self._by_type[new.type] = new
        if new != old and not new.ok:
            level = logging.INFO if new.progressing else logging.WARNING
            log.log(level, "%s", f"{new.message}. {new.remedy}".strip())
        elif new.ok and old and not old.ok and not old.progressing:
            log.info("no longer true: %s", old.message)
