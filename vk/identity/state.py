"""Loads and saves what enrolment leaves for the daemon. Every later release must read format 1."""

import json
import logging
from dataclasses import dataclass, field

import msgspec

from vk.errors import VkError
from vk.identity.certificate import Certificate, check_bundle
from vk.identity.store import Store
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import KubeError
from vk.kube.resources import Json, timestamp
from vk.logs import FaultLog
from vk.peering.names import node_user

log = logging.getLogger(__name__)

FORMAT = 1
RECORD = "peering.json"  # Written last: without it, an enrolment did not finish.
CA = "ca.crt"
CLIENT = "client.pem"
# These two are only caches: the daemon replaces one that is damaged.
SERVING = "serving.pem"
SERVERS = "servers.json"


class Repairable(VkError):
    """The stored state is unusable, and `vk enrol` repairs it."""

    def __init__(self, problem: str, name: str, store: Store) -> None:
        super().__init__(f"{problem}. {repair_hint(name, store)}")


def repair_hint(name: str, store: Store) -> str:
    command = f"`vk enrol {name} {store.flag}`"
    return f"Repair it with an admin's kubeconfig: {command}. No pod is restarted."


class Enrolment(msgspec.Struct, frozen=True):
    name: str
    consumer_id: str
    server: str  # Where the node's certificate is accepted.
    tls_name: str | None = None
    proxy_url: str | None = None
    # What `vk run` granted itself, and with which kubeconfig. Empty when Helm made the grants.
    terms: Json = {}

    def __repr__(self) -> str:
        """Leave out the proxy's URL, which may hold a password."""
        return f"<Enrolment of {self.name} at {self.server}>"


@dataclass(frozen=True)
class State:
    record: Enrolment
    ca: bytes = field(repr=False)
    client: Certificate

    def access(self) -> ClusterAccess:
        """Return the access that reaches the consumer and authenticates as the node."""
        return ClusterAccess(
            "consumer",
            self.record.server,
            Credential(pem=self.client.pem),
            ca=self.ca,
            tls_name=self.record.tls_name,
            proxy_url=self.record.proxy_url,
        )


async def load_record(store: Store, name: str) -> Enrolment | None:
    """Load the enrolment's record, or return None if nothing is enrolled in this store.

    Raises Repairable if the record is damaged, and VkError if it is another node's or a newer vk's.
    """
    if (data := (await store.read(RECORD)).get(RECORD)) is None:
        return None
    try:
        stored = json.loads(data)
        if stored["format"] > FORMAT:
            raise VkError(f"{store.where} was written by a newer vk. Upgrade this one.")
        record = msgspec.convert(stored, Enrolment)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Repairable(f"{RECORD} in {store.where} is damaged", name, store) from None
    if record.name != name:
        raise VkError(
            f"{store.where} holds the keys of {record.name!r}, not {name!r}. "
            "Give each peering its own."
        )
    return record


async def load(store: Store, name: str) -> State | None:
    """Load the record, the CA and the client certificate, or return None if nothing is enrolled.

    Raises as `load_record` does, and Repairable for a missing, damaged or expired certificate.
    """
    if (record := await load_record(store, name)) is None:
        return None
    files = await store.read(CA, CLIENT)
    reading = CA
    try:
        ca = check_bundle(files[CA])
        reading = CLIENT
        client = Certificate(files[CLIENT])
        if client.user != node_user(name):
            raise ValueError
    except (ValueError, KeyError):
        raise Repairable(f"{reading} in {store.where} is missing or damaged", name, store) from None
    if client.expired:
        problem = f"the node's certificate in {store.where} expired at {timestamp(client.expires)}"
        raise Repairable(problem, name, store)
    return State(record, ca, client)


async def wait_for(store: Store, name: str) -> State:
    """Wait until the enrolment has finished and the store can be read, then return as `load`."""
    faults, backoff = FaultLog(log), Backoff()
    while True:
        try:
            if state := await load(store, name):
                return state
            faults.report(f"waiting for `vk enrol {name}` to put the node's keys in {store.where}")
        except KubeError as error:
            faults.report(f"waiting for {store.where}: {error}", error.code)
        await backoff.wait()


async def save(store: Store, state: State) -> None:
    record = json.dumps({"format": FORMAT, **msgspec.to_builtins(state.record)}, indent=2)
    await store.write({CA: state.ca, CLIENT: state.client.pem, RECORD: record.encode() + b"\n"})
