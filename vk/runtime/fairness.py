"""Divides what a gateway's clients share among namespaces, and within each among pods. No I/O.

Everything is charged to a tenant, which is a path that starts with a namespace. Each step of the
path is divided in the same way, so a namespace gains nothing by having many pods. `Usage` divides
amounts, such as connections and bytes. `Turns` divides time, on the event loop and on the link.
"""

from collections import OrderedDict
from collections.abc import Container, Iterator
from typing import Generic, TypeVar

Tenant = tuple[str, ...]
T = TypeVar("T")

# Each step of a path may hold this much of what its siblings leave. So one namespace gets 80% of
# an idle gateway, and one pod half of it after three steps. There is some left for the next.
SHARE = 0.8
GATEWAY: Tenant = ("/",)  # For the gateways' own messages. No namespace has this name.


def tenant_of(client: str, target: str) -> Tenant:
    """The tenant of a connection: the client's namespace, the target's namespace, and the client.

    Both names start with `NAMESPACE/`, and clients that are no known pods have an empty one. The
    target counts because a client such as an ingress controller works for many namespaces, and
    the servers of one of those must not use up its share.
    """
    namespace, _, pod = client.partition("/")
    return namespace, target.partition("/")[0], pod


class _Account(Generic[T]):
    __slots__ = ("holders", "parts", "size")

    def __init__(self) -> None:
        self.size = 0
        self.parts: dict[str, _Account[T]] = {}
        self.holders: dict[T, int] = {}  # The oldest is first.


class Usage(Generic[T]):
    """Tracks how much of one resource each holder and each tenant has.

    All tenants in one Usage must be paths of the same length.
    """

    def __init__(self) -> None:
        self._root: _Account[T] = _Account()
        self._holders: dict[T, tuple[Tenant, int]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[T]:
        return iter(self._holders)

    @property
    def total(self) -> int:
        return self._root.size

    def size_of(self, holder: T) -> int:
        entry = self._holders.get(holder)
        return entry[1] if entry else 0

    def held_by(self, tenant: Tenant) -> int:
        account = self._root
        for name in tenant:
            if (part := account.parts.get(name)) is None:
                return 0
            account = part
        return account.size

    def available(self, tenant: Tenant, limit: int) -> int:
        """Return how much more of `limit` the tenant may take. Negative if over its share."""
        account: _Account[T] | None = self._root
        held = self._root.size
        for name in tenant:
            account = account.parts.get(name) if account else None
            own = account.size if account else 0
            left = limit - (held - own)
            limit, held = int(left * SHARE) if left > 1 else left, own
        return limit - held

    def has_room(self, tenant: Tenant, limit: int) -> bool:
        """Whether any of `limit` is available to the tenant. Quick while little is in use."""
        steps = len(tenant)  # Each may round the share down by one.
        return self._root.size + steps < limit * SHARE**steps or self.available(tenant, limit) > 0

    def hold(self, holder: T, tenant: Tenant, size: int = 1) -> None:
        """Record that `holder` now has `size` in total. A holder never changes its tenant."""
        entry = self._holders.get(holder)
        if not (change := size - entry[1] if entry else size):
            return
        if not size:
            self.release(holder)
            return
        self._holders[holder] = tenant, size
        account = self._root
        account.size += change
        for name in tenant:
            if (part := account.parts.get(name)) is None:
                part = account.parts[name] = _Account()
            account = part
            account.size += change
        account.holders[holder] = size

    def release(self, holder: T) -> None:
        if (entry := self._holders.pop(holder, None)) is None:
            return
        (tenant, size), account = entry, self._root
        account.size -= size
        for name in tenant:
            part = account.parts[name]
            part.size -= size
            if not part.size:
                del account.parts[name]
                return
            account = part
        del account.holders[holder]

    def pop_heaviest(self) -> T:
        """Release and return the largest holder of the largest tenant, the oldest on a tie."""
        account = self._root
        while account.parts:
            account = max(account.parts.values(), key=lambda part: part.size)
        holder = max(account.holders, key=account.holders.__getitem__)
        self.release(holder)
        return holder


class _Queue(Generic[T]):
    __slots__ = ("items", "parts", "spent")

    def __init__(self) -> None:
        self.spent = 0.0
        self.parts: OrderedDict[str, _Queue[T]] = OrderedDict()
        self.items: OrderedDict[T, None] = OrderedDict()

    def first(self, path: Tenant, skipping: Container[Tenant]) -> tuple[T, Tenant] | None:
        """Return the next item and its tenant, passing over the tenants in `skipping`, or None."""
        for item in self.items:
            return item, path
        for name, part in self.parts.items():
            if (longer := (*path, name)) not in skipping and (
                found := part.first(longer, skipping)
            ):
                return found
        return None


class Turns(Generic[T]):
    """A queue in which tenants take turns. A turn lasts until its items have cost `length`."""

    def __init__(self, length: float) -> None:
        self._length = length
        self._root: _Queue[T] = _Queue()
        self._tenants: dict[T, Tenant] = {}

    def __len__(self) -> int:
        return len(self._tenants)

    def add(self, item: T, tenant: Tenant) -> None:
        """Queue `item` behind its tenant's other items. An item already queued keeps its place."""
        if item in self._tenants:
            return
        self._tenants[item] = tenant
        queue = self._root
        for name in tenant:
            if (part := queue.parts.get(name)) is None:
                part = queue.parts[name] = _Queue()
            queue = part
        queue.items[item] = None

    def discard(self, item: T) -> None:
        if (tenant := self._tenants.pop(item, None)) is None:
            return
        path = [self._root]
        for name in tenant:
            path.append(path[-1].parts[name])
        del path[-1].items[item]
        for name in reversed(tenant):
            queue = path.pop()
            if queue.items or queue.parts:
                return
            del path[-1].parts[name]

    def pop(self, skipping: Container[Tenant] = ()) -> tuple[T, Tenant] | None:
        """Remove and return the next item, with the tenant to `charge` once it has been served.

        Tenants whose path starts with one in `skipping` keep their items.
        """
        if found := self._root.first((), skipping):
            self.discard(found[0])
        return found

    def charge(self, tenant: Tenant, cost: float) -> None:
        """Add `cost` to the tenant's turn, and move the tenant to the back if its turn is over."""
        queue = self._root
        for name in tenant:
            if (part := queue.parts.get(name)) is None:
                return
            part.spent += cost
            if part.spent >= self._length:
                part.spent = 0.0
                queue.parts.move_to_end(name)
            queue = part
