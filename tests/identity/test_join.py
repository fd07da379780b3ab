"""Reading a join Secret and a stored credential, and the decisions of vk and the agent on them."""

import base64
import json
from dataclasses import replace

import pytest

from vk.agent.join import is_current, is_same_consumer
from vk.errors import VkError
from vk.identity.joining import foreign, leads_elsewhere
from vk.identity.provider_credential import supersedes
from vk.kube import tokens
from vk.kube.credentials import Credential
from vk.peering import join
from vk.peering.remote import Remote

SERVER = "https://192.0.2.1:6443"


def token(account="vk-edge-join", issued=1000):
    """A token as an API server writes it. With `issued=None`, it is a lasting one."""
    claims = {"sub": f"system:serviceaccount:there:{account}"}
    if issued is not None:
        bound = {"serviceaccount": {"uid": "account-1"}, "secret": {"uid": "secret-1"}}
        claims |= {"iat": issued, "exp": issued + 600, "kubernetes.io": bound}
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    return f"head.{payload}.signature"


OFFER = join.Join(
    name="edge",
    id="id-1",
    namespace="there",
    provider="p-1",
    token=token(),
    server=SERVER,
    ca="A\nB",
)


def secret(**data):
    return {"data": {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}}


def held(issued=1000, consumer_id="id-1"):
    access = replace(OFFER.access(), credentials=Credential(token("vk-edge", issued)))
    return Remote(access, "edge", consumer_id, "there")


@pytest.mark.parametrize(
    "copied",
    [
        lambda data: data,
        lambda data: data + b"\n",
        lambda data: data.replace(b"\n", b"\r\n") + b"\r\n",
        lambda data: b"\xef\xbb\xbf" + data,
    ],
    ids=["clean", "newline", "crlf", "bom"],
)
def test_a_join_as_people_copy_it_reads_the_same(copied):
    data = {k: base64.b64encode(copied(base64.b64decode(v))) for k, v in OFFER.data().items()}
    assert join.read_join({"data": data}) == OFFER


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"token": ""}, "no key token"),
        ({"token": token()[:40]}, "token is damaged"),
        ({"token": base64.b64encode(token().encode()).decode()}, "token is damaged"),
        ({"token": f"{token()}\r\nHost: x"}, "token is damaged"),
        ({"token": token(issued=None)}, "token is damaged"),
        ({"namespace": "elsewhere"}, "does not belong"),
        ({"id": "a,vk/peering=other"}, "not a label's value"),
        ({"server": "http://192.0.2.1"}, "not an https address"),
        ({"proxy_url": "file://user:signature@x"}, "not a proxy"),
    ],
)
def test_a_damaged_join_is_refused_without_showing_its_token(fields, message):
    with pytest.raises(VkError, match=message) as raised:
        join.read_join({"data": replace(OFFER, **fields).data()})
    assert "signature" not in str(raised.value) + repr(OFFER)


HAND_MADE = f"""
current-context: provider
contexts: [{{name: provider, context: {{cluster: provider, user: vk}}}}]
clusters: [{{name: provider, cluster: {{server: "{SERVER}"}}}}]
users: [{{name: vk, user: {{USER}}}}]
"""


def test_a_hand_made_kubeconfig_gets_its_namespace_from_its_lasting_token():
    text = HAND_MADE.replace("USER", f"token: {token('vk-edge', None)}")
    found = join.read_credential(secret(kubeconfig=text), "edge", "uid-1")
    assert (found.name, found.id, found.namespace) == ("edge", "uid-1", "there")
    named = join.read_credential(secret(kubeconfig=text, name="acme", id="id-2"), "edge", "uid-1")
    assert (named.name, named.id) == ("acme", "id-2")


@pytest.mark.parametrize("user", ["tokenFile: /etc/hostname", "exec: {command: id}", "["])
def test_a_stored_credential_names_no_file_and_no_plugin(user):
    stored = secret(kubeconfig=HAND_MADE.replace("USER", user))
    assert join.read_credential(stored, "edge", "uid-1") is None


def test_an_older_credential_that_is_put_back_replaces_only_a_rejected_one():
    assert supersedes(held(2000), held(1000), rejected=False)
    assert supersedes(held(1000), held(None), rejected=False)
    for older in (held(500), held(None)):
        assert not supersedes(older, held(1000), rejected=False)
        assert supersedes(older, held(1000), rejected=True)
    assert not supersedes(held(2000, "id-2"), held(1000), rejected=True)


def test_a_join_for_another_provider_or_peering_is_foreign():
    def node(provider="p-1", known_as="edge/id-1"):
        return {"metadata": {"annotations": {"vk/provider": provider, "vk/known-as": known_as}}}

    assert foreign(OFFER, None, None) is foreign(OFFER, held(), node()) is None
    assert foreign(OFFER, None, node(provider="p-2")) == "another provider"
    assert "another peering" in foreign(OFFER, None, node(known_as="edge/id-2"))
    assert "another peering" in foreign(OFFER, held(consumer_id="id-2"), None)


def test_an_unreachable_provider_is_joined_again_only_at_a_newer_address():
    moved = {"data": replace(OFFER, server="https://192.0.2.2").data()}
    assert leads_elsewhere(moved, held(500))
    assert not leads_elsewhere(moved, held(2000))
    assert not leads_elsewhere({"data": OFFER.data()}, held(500))


def test_the_agent_replaces_a_join_token_that_is_due_or_dead():
    def current(now=1001, secret_uid="secret-1", account_uid="account-1", server=SERVER):
        stored = {"metadata": {"uid": secret_uid}, "data": OFFER.data()}
        wanted = replace(OFFER, token="", server=server)
        return is_current(stored, wanted, {"metadata": {"uid": account_uid}}, now)

    assert current() and tokens.claims(OFFER.token).renewal_due == 1060
    for change in ({"now": 1061}, {"secret_uid": "x"}, {"account_uid": "x"}, {"server": ""}):
        assert not current(**change), change


def test_only_the_consumer_that_accepted_can_try_again():
    def by(**said):
        return {"metadata": {"annotations": {f"vk/accepted-{k}": v for k, v in said.items()}}}

    first = by(**{"by": "uid-1", "as": "edge"})
    assert is_same_consumer(first, first)
    assert not is_same_consumer(by(**{"by": "uid-2", "as": "edge"}), first)
    assert not is_same_consumer(by(), by())
