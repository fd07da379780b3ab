"""The join Secret, and the credential that vk gets for it, in a peering made by Helm alone."""

import base64
import json

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.e2e.changing.support import LIGHT
from tests.e2e.invitations.support import ByHelm, stored_token
from tests.e2e.peering.support import Installed, acting_as, secret_data
from tests.lab import holds, wait_for
from tests.lab.manifests import resource
from vk.kube import tokens

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


def test_a_join_serves_once_and_a_bad_one_harms_nothing(lab, provider, consumer):
    with ByHelm(lab) as edge, ByHelm(lab) as second:
        there = edge.homes["provider"]
        edge.install("consumer")
        assert edge.join in edge.credential("NoJoinSecret")["message"]
        edge.install("provider")
        offered = edge.offered()
        edge.copy(offered | {"token": offered["token"][:200]})
        assert "token is damaged" in edge.credential("JoinDamaged")["message"]

        # As if vk had accepted, and had never got the answer.
        who = {"vk/accepted-by": edge.consumer_id, "vk/accepted-as": edge.name}
        lost = resource("v1", "Secret", edge.accepted)
        provider.create(lost | {"metadata": {"name": edge.accepted, "annotations": who}}, there)
        edge.copy({key: value.replace(b"\n", b"\r\n") + b"\r\n" for key, value in offered.items()})
        edge.credential()
        edge.run_pod("hello", "echo hello")
        copy = edge.copy_uid("hello")
        provider.wait_gone("secret", edge.join, there)
        listed = json.loads(lab.run("vk", "invitations", *edge.clusters, "-o", "json").stdout)
        (mine,) = [each for each in listed["guests"] if each["name"] == edge.name]
        assert mine["consumer"] == edge.consumer_id
        assert mine["namespaces"] == [edge.remote_namespace]

        second.install("consumer")
        second.copy(offered)
        assert (
            edge.accepted.replace(edge.name, second.name)
            in (second.credential("JoinUsed")["remedy"])
        )
        edge.check_streams("hello")

        # Neither the spent join nor a new account of the same name brings a credential back.
        first, account = stored_token(edge), f"vk-{edge.name}"
        provider.delete("serviceaccount", account, there)
        edge.install("provider")
        for side, home in edge.homes.items():
            lab.run("helm", "rollback", edge.name, "1", f"--kube-context={side}", "-n", home)
        assert "has revoked" in edge.credential("Rejected")["message"]
        assert edge.rejects(first) and edge.rejects(offered["token"].decode())

        second.install("provider")
        edge.copy(second.offered())
        edge.credential("JoinForeign")
        consumer.delete("secret", f"{account}-provider", edge.home)
        for pod in edge.replicas():  # The new one has only the Node to go by.
            consumer.delete("pod", pod["metadata"]["name"], edge.home)
            consumer.wait_gone("pod", pod["metadata"]["name"], edge.home)
        consumer.wait_ready("pod", edge.replicas()[0]["metadata"]["name"], edge.home)
        holds(lambda: not provider.find("secret", second.accepted, second.homes["provider"]), 10)

        edge.copy(edge.offered())
        edge.credential()
        edge.check_streams("hello")
        assert edge.copy_uid("hello") == copy
        lab.run("vk", "revoke", second.name, *second.clusters)


def test_the_credential_is_renewed_without_the_agent_and_comes_back(lab, provider, consumer):
    with ByHelm(lab, certificateLifetime=600, replicas=2) as edge:
        there, name = edge.homes["provider"], f"vk-{edge.name}-provider"
        edge.install("provider")
        edge.install("consumer")
        edge.copy(edge.offered())
        copied = consumer.get("secret", edge.join, edge.home)
        edge.run_pod("hello", "echo hello")
        first, earlier = stored_token(edge), consumer.get("secret", name, edge.home)
        claims = tokens.claims(first)
        assert claims.expires - claims.issued == 600

        provider.patch("deployment", f"vk-{edge.name}-agent", {"spec": {"replicas": 0}}, there)
        wait_for(lambda: stored_token(edge) != first, timeout=150)
        assert tokens.claims(stored_token(edge)).expires > claims.expires
        consumer.patch("secret", name, {"data": earlier["data"]}, edge.home)
        wait_for(lambda: stored_token(edge) != first)
        consumer.delete("secret", name, edge.home)
        renewed = wait_for(lambda: stored_token(edge))

        provider.delete("secret", edge.accepted, there)
        edge.credential("Rejected")
        assert edge.rejects(first) and edge.rejects(renewed)
        assert consumer.get("secret", edge.join, edge.home) == copied  # vk never writes it.
        provider.patch("deployment", f"vk-{edge.name}-agent", {"spec": {"replicas": 1}}, there)
        replicas = {pod["metadata"]["name"] for pod in edge.replicas()}
        edge.copy(edge.offered())
        edge.credential()
        # The standby has followed, so it can take over.
        lease = consumer.get("lease", edge.name, "kube-node-lease")
        leader = next(each for each in replicas if each in lease["spec"]["holderIdentity"])
        consumer.patch("deployment", f"vk-{edge.name}", {"spec": {"replicas": 1}}, edge.home)
        consumer.delete("pod", leader, edge.home)
        edge.run_pod("after")
        edge.check_streams("hello")


def test_vk_peer_repairs_a_lost_credential_and_leaves_a_working_one(lab, provider, consumer):
    with Installed(lab, **LIGHT) as edge:
        edge.peer()
        edge.run_pod("hello", "echo hello")
        first, pods = stored_token(edge), edge.own_pods()
        edge.peer("--reuse-values")
        assert stored_token(edge) == first
        for kind, name in (("secret", "-accepted"), ("serviceaccount", "")):
            before = stored_token(edge)
            provider.delete(kind, f"vk-{edge.name}{name}", edge.homes["provider"])
            edge.peer("--reuse-values")
            assert stored_token(edge) != before
            edge.check_streams("hello")
        assert edge.own_pods() == pods


def test_after_an_outage_that_outlasts_the_credential_one_command_joins_again(lab, consumer):
    with Installed(lab, **LIGHT) as edge:
        edge.peer()
        edge.run_pod("hello", "echo hello")
        copy, name = edge.copy_uid("hello"), f"vk-{edge.name}"
        consumer.patch("deployment", name, {"spec": {"replicas": 0}}, edge.home)
        wait_for(lambda: not edge.replicas())
        token = stored_token(edge)
        assert acting_as(edge.provider, token=aged(edge.provider, token, 29)).request("GET", "/api")
        kubeconfig = secret_data(consumer, f"{name}-provider", edge.home)["kubeconfig"].decode()
        expired = {"kubeconfig": kubeconfig.replace(token, aged(edge.provider, token, 31))}
        consumer.patch("secret", f"{name}-provider", {"stringData": expired}, edge.home)
        consumer.patch("deployment", name, {"spec": {"replicas": 1}}, edge.home)

        def status():
            said = lab.run("vk", "status", edge.name, check=False).stdout
            assert "credential for the provider expired at" in said, said
            return said

        assert f"vk peer {edge.name} --reuse-values" in wait_for(status)
        edge.peer("--reuse-values")
        edge.check_streams("hello")
        assert edge.copy_uid("hello") == copy


def aged(cluster, token, days):
    """The token as the lab's cluster would have signed it that many days earlier."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    header, payload, _ = token.split(".")
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    claims |= {name: claims[name] - days * 86400 for name in ("iat", "nbf", "exp")}
    signed = f"{header}.{encoded(json.dumps(claims).encode())}"
    key = serialization.load_pem_private_key(cluster.token_key.read_bytes(), None)
    r, s = utils.decode_dss_signature(key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
    return f"{signed}.{encoded(r.to_bytes(32) + s.to_bytes(32))}"
