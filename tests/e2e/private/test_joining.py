"""The ways to a private provider's peering, other than `vk peer` with both kubeconfigs."""

import json

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import PEER_SECONDS, Installed, refusal
from tests.e2e.private.credentials import check_only_opens
from tests.e2e.private.support import admin_of, container_of, link_condition, private
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from tests.lab.options import ROOT
from tests.lab.pki import write_json

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


def test_two_admins_peer_with_a_request_that_serves_once(lab, tmp_path):
    consumers, providers = admin_of(lab.consumer), admin_of(lab.provider)
    guest, file, earlier = unique("acme"), tmp_path / "request.json", tmp_path / "earlier.json"
    with private(lab, **LIGHT) as edge:
        more = edge.consumer.create_namespace(unique("more"))
        common = f"--image={edge.image}", f"--values={edge.values}", f"--offload={edge.namespace}"

        def invite(who, path, *flags, **keywords):
            return providers("invite", who, f"--request={path}", *common, *flags, **keywords)

        consumers("peer", edge.name, f"--request={earlier}", *common)
        consumers("peer", edge.name, f"--request={file}", *common)
        assert file.stat().st_mode & 0o077 == 0
        token = json.loads(file.read_text())["offer"]["token"]
        check_only_opens(edge, token, f"vk-{edge.name}:link")
        assert "withdrawn" in refusal(invite(guest, earlier, check=False))
        earlier.write_text(file.read_text().replace("eyJ", "eyK"))
        assert "damaged" in refusal(invite(guest, earlier, check=False))
        assert not [each for each in lab.provider.list("namespace") if guest in json.dumps(each)]

        try:
            invite(guest, file, "--quota=pods=3")
            edge.remote_namespace = f"{edge.namespace}-{guest}"
            edge.run_pod("hello", "echo hello")
            edge.check_streams("hello")
            (quota,) = lab.provider.list("resourcequota", edge.remote_namespace)
            assert quota["spec"]["hard"]["pods"] == "3"
            wait_for(lambda: consumers("status", edge.name))
            assert guest in providers("invitations").stdout
            assert "has been used" in refusal(invite(unique("other"), file, check=False))

            # Only the provider's admin can add a namespace, and needs no file for that.
            assert "terms" in refusal(consumers("offload", edge.name, more, check=False))
            assert not lab.provider.find("namespace", f"{more}-{guest}")
            providers("invite", guest, *common, f"--offload={more}", "--yes")
            consumers("offload", edge.name, more)
            edge.run_pod("more", namespace=more)

            # The consumer revokes the agent, and the two join again as the docs say.
            before = container_of(edge, "hello")
            lab.consumer.delete("secret", f"vk-{edge.name}-accepted", edge.home)
            consumers("peer", edge.name, "--reuse-values", f"--request={file}")
            assert "--reissue" in refusal(invite(guest, file, check=False))
            invite(guest, file, f"--offload={more}", "--reissue", "--yes")
            edge.check_streams("hello")
            assert container_of(edge, "hello") == before

            consumers("unpeer", edge.name, "--force")
            assert not lab.consumer.find("node", edge.name)
            wait_for(lambda: lab.provider.list("pod", edge.remote_namespace) == [])
        finally:
            providers("revoke", guest, "--force", check=False)
            edge.consumer.delete("namespace", more)


def test_helm_alone_needs_only_the_join_secret(lab, tmp_path):
    with private(lab) as edge:
        home, join = unique("home"), f"vk-{edge.name}-join"
        values = LIGHT | {
            "name": edge.name,
            "image": edge.image,
            "offload": [edge.namespace],
            "dialFrom": "provider",
            "server": lab.consumer.servers[0].url,
        }
        file = write_json(tmp_path / "edge.json", values)
        for side in ("provider", "consumer"):
            install = "install", "any", ROOT / "charts/vk", f"--values={file}", f"--set=side={side}"
            where = f"--kube-context={side}", f"--namespace={home}", "--create-namespace"
            lab.run("helm", *install, *where, "--wait", timeout=PEER_SECONDS)

        data = wait_for(lambda: lab.consumer.get("secret", join, home))["data"]
        lab.provider.create(resource("v1", "Secret", join, home, data=data))

        edge.run_pod("hello", "echo hello")
        edge.check_streams("hello")
        lab.consumer.wait_gone("secret", join, home)


def test_if_neither_side_reaches_the_other_both_errors_are_named_and_nothing_changes(lab):
    with private(lab) as edge, lab.firewall(lab.provider, lab.consumer):
        error = refusal(edge.peer(check=False))
        for cluster in (lab.consumer, lab.provider):
            assert f"{cluster.servers[0].url}: no answer in time" in error
        assert edge.traces() == []


def test_the_flag_turns_a_peering_round_and_is_remembered(lab):
    with Installed(lab, **LIGHT) as edge:
        done = edge.peer()
        assert "--dial-from consumer" in done.stdout + done.stderr
        edge.run_pod("hello", "echo hello")
        before = container_of(edge, "hello")

        edge.peer("--dial-from=provider", "--yes")
        with lab.firewall(lab.consumer, lab.provider):
            edge.peer("--node-label=again=true", "--yes")
            assert link_condition(edge)["ok"]
            edge.check_streams("hello")
            assert "go on dialling" in refusal(edge.peer("--dial-from=consumer", "-y", check=False))

        edge.peer("--dial-from=consumer", "--yes")
        with lab.firewall(lab.provider, lab.consumer):
            edge.check_streams("hello")
        assert container_of(edge, "hello") == before
