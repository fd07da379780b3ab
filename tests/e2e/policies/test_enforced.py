"""NetworkPolicies under a real enforcer, for pods on either side of a peering.

A connection between two pods on real nodes holds vk's rule to the enforcer. The others hold vk to
that rule. $POLICY_SEEDS, such as 100-140, picks other generated policies.
"""

import os
import random
from contextlib import contextmanager

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.invitations.support import Invited, refusal_of
from tests.e2e.peering.support import Installed, acting_as
from tests.e2e.policies.scene import DB, WEB, Scene
from tests.lab import holds, wait_for
from tests.lab.manifests import condition, resource
from tests.policies.support import NAME, PORTS, generate, policy

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]

SEEDS = range(*map(int, os.environ.get("POLICY_SEEDS", "0-20").split("-")))
DENY = {"ingress": [], "egress": []}


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(policies=True) as lab:
        yield lab


@contextmanager
def stopped(cluster, home, deployment):
    spec = cluster.get("deployment", deployment, home)["spec"]
    labels = ",".join(map("=".join, spec["selector"]["matchLabels"].items()))
    cluster.patch("deployment", deployment, {"spec": {"replicas": 0}}, home)
    try:
        wait_for(lambda: not cluster.list("pod", home, labels=labels))
        yield
    finally:
        cluster.patch("deployment", deployment, {"spec": {"replicas": spec["replicas"]}}, home)


def agent_stopped(scene, home, name):
    return stopped(scene.provider, home, f"vk-{name}-agent")


def as_kube_router_means_them(policies):
    """The policies without the three forms for which its controller departs from the API's text.

    It tries a policy's ingress rules on egress too, if one policy has both. It finds a named port
    for egress only among the pods of a selector. And one block's exception hides another block.
    """
    for each in policies:
        meta, spec = each["metadata"], each["spec"]
        for direction, key in (("ingress", "from"), ("egress", "to")):
            for rule in spec.get(direction, []):
                blocks = [peer for peer in rule.get(key, []) if "ipBlock" in peer]
                if len(blocks) > 1:
                    rule[key] = blocks[:1]
                if direction == "egress" and (blocks or key not in rule):
                    for port in rule.get("ports", []):
                        port |= {"port": 8001} if port.get("port") == "http" else {}
            if direction in spec:
                half = {"podSelector": spec["podSelector"], direction: spec[direction]}
                yield policy(f"{meta['name']}-{direction}", meta["namespace"], **half)


class Generated:
    blocks = ("0.0.0.0/0", "10.42.0.0/16", "0.0.0.0/0!10.42.0.0/16")

    def test_generated_policies_mean_the_same_wherever_the_pods_run(self, scene):
        allowed = []
        with scene.under():
            for seed in SEEDS:
                policies = generate(
                    random.Random(seed), list(scene.namespaces.values()), self.blocks
                )
                policies = list(as_kube_router_means_them(policies))
                scene.set_policies(policies)
                allowed.append(scene.holds(policies))
        tried = len(SEEDS) * len(scene.routes) * len(PORTS)
        print(f"{sum(allowed)} of {tried} connections were allowed")
        assert 0.1 < sum(allowed) / tried < 0.9
        scene.holds([])
        wait_for(lambda: scene.written(scene.consumer) == scene.written(scene.provider) == [])

    def test_a_change_of_labels_counts_at_once(self, scene):
        shop, park = scene.offloaded
        peer = {
            "namespaceSelector": {"matchLabels": {"new": "yes"}},
            "podSelector": {"matchLabels": WEB},
        }
        with scene.under(policy("new", shop, ingress=[{"from": [peer]}])) as policies:
            scene.holds(policies)
            before = dict(scene.pods)
            for name in ("near-back", "far-park"):
                scene.consumer.patch("pod", name, {"metadata": {"labels": WEB}}, park)
                labels = before[name].namespace_labels | {"new": "yes"}
                scene.pods[name] = before[name]._replace(labels=WEB, namespace_labels=labels)
            scene.consumer.patch("namespace", park, {"metadata": {"labels": {"new": "yes"}}})
            try:
                scene.holds(policies)
            finally:
                scene.pods = before
                scene.consumer.patch("namespace", park, {"metadata": {"labels": {"new": None}}})
                for name in ("near-back", "far-park"):
                    labels = dict.fromkeys(WEB) | before[name].labels
                    scene.consumer.patch("pod", name, {"metadata": {"labels": labels}}, park)


class WithAgent:
    def test_with_the_agent_stopped_only_a_pod_that_needs_a_new_policy_waits(self, scene, release):
        shop, consumer = scene.offloaded[0], scene.consumer
        old = policy("old", shop, podSelector={"matchLabels": DB}, ingress=[])
        new = policy("new", shop, podSelector={"matchLabels": {"app": "new"}}, ingress=[])
        with scene.under(old):
            scene.holds([old])
            with agent_stopped(scene, *release):
                scene.set_policies([old, new])
                for name, labels in (
                    ("far-old", DB),
                    ("far-open", {}),
                    ("far-new", {"app": "new"}),
                ):
                    scene.create(name, "shop", labels)
                for name in ("far-old", "far-open"):
                    consumer.wait_ready("pod", name, shop)

                def why():
                    return condition(consumer.get("pod", "far-new", shop), "vk/Offloaded")

                wait_for(lambda: "NetworkPolicy new" in why().get("message", ""))
                assert not scene.provider.find("pod", "far-new", scene.remote(shop))
                report = scene.edge.lab.run("vk", "doctor", scene.edge.name, check=False).stdout
                assert "NetworkPolicy new" in report, report
            consumer.wait_ready("pod", "far-new", shop)
        for name in ("far-old", "far-open", "far-new"):
            consumer.delete("pod", name, shop)

    def test_policies_that_are_deleted_or_edited_come_back(self, scene):
        shop = scene.offloaded[0]
        rule = {"from": [{"podSelector": {"matchLabels": WEB}}]}
        with scene.under(policy("guard", shop, ingress=[rule])) as policies:
            scene.holds(policies)
            for cluster, namespace in (
                (scene.consumer, shop),
                (scene.provider, scene.remote(shop)),
            ):

                def specs(cluster=cluster, namespace=namespace):
                    found = cluster.list("networkpolicy", namespace, labels="vk/peering")
                    return {each["metadata"]["name"]: each["spec"] for each in found}

                before = specs()
                (name,) = (each for each in before if "guard" in each or "gateway" in each)
                cluster.patch("networkpolicy", name, {"spec": {"ingress": [{}]}}, namespace)
                wait_for(lambda before=before, specs=specs: specs() == before)
                cluster.delete("networkpolicy", name, namespace)
                wait_for(lambda before=before, specs=specs: specs() == before)

    def test_a_deleted_request_lifts_no_policy_while_vk_is_away(self, scene):
        shop, provider, edge = scene.offloaded[0], scene.provider, scene.edge
        remote, target = scene.remote(shop), [(scene.routes["far-web", "far-db"], "TCP", 8000)]

        def request():
            names = (each["metadata"]["name"] for each in provider.list("configmap", remote))
            return next((each for each in names if each.startswith("vk.policies.")), None)

        def copies():
            return [each["metadata"]["uid"] for each in provider.list("networkpolicy", remote)]

        with scene.under(policy("deny", shop, ingress=[])) as policies:
            scene.holds(policies)
            with stopped(scene.consumer, edge.home, f"vk-{edge.name}"):
                before = copies()
                provider.delete("configmap", request(), remote)
                wait_for(request)
                holds(lambda: scene.answers(scene.pods["far-web"], target) == [""], 3)
                assert copies() == before
                scene.set_policies([])
            scene.holds([], timeout=90)
            wait_for(lambda: scene.written(provider) == [])

    def test_no_pod_starts_where_the_providers_own_policy_would_cancel_its_deny_all(self, scene):
        shop, consumer, provider = scene.offloaded[0], scene.consumer, scene.provider
        remote = scene.remote(shop)
        provider.patch("namespace", remote, {"metadata": {"labels": {"tenant": "yes"}}})

        def admitting(labels):
            rule = {"from": [{"namespaceSelector": {"matchLabels": labels}}]}
            return policy("own", remote, podSelector={"matchLabels": DB}, ingress=[rule])

        def why():
            return condition(consumer.get("pod", "far-held", shop), "vk/Offloaded")

        provider.apply(admitting({"tenant": "yes"}))
        try:
            with scene.under(policy("deny", shop, ingress=[])):
                wait_for(lambda: "LooserInProvider" in " ".join(consumer.events("deny", shop)))
                scene.create("far-held", "shop", DB)
                scene.create("far-free", "shop", WEB)
                consumer.wait_ready("pod", "far-free", shop)
                wait_for(lambda: f"{remote}/own allows more" in why().get("message", ""))
                assert not provider.find("pod", "far-held", remote)
                report = scene.edge.lab.run("vk", "doctor", scene.edge.name, check=False).stdout
                assert f"{remote}/own" in report, report
                provider.apply(admitting({"team": "monitoring"}))
                consumer.wait_ready("pod", "far-held", shop)
        finally:
            provider.delete("networkpolicy", "own", remote)
        for name in ("far-held", "far-free"):
            consumer.delete("pod", name, shop)


class WithNetwork:
    def test_a_policy_that_admits_only_its_own_namespace_works_as_in_rke2s_cis_profile(self, scene):
        policies = [
            policy(
                "default-network-policy",
                each,
                ingress=[{"from": [{"podSelector": {}}]}],
            )
            for each in scene.namespaces.values()
        ]
        with scene.under(*policies):
            assert scene.holds(policies) == (4 * 3 + 2) * len(PORTS)

    def test_names_resolve_only_where_egress_allows_dns(self, scene):
        far, shop = scene.pods["far-web"], scene.offloaded[0]
        system = {"namespaceSelector": {"matchLabels": {NAME: "kube-system"}}}
        to_dns = {"to": [system], "ports": [{"protocol": "UDP", "port": 53}]}

        def resolves():
            script = "dig +short +search +time=1 +tries=1 far-db | grep -c '^10' || true"
            return scene.run(far, "sh", "-c", script).strip() == "1"

        with scene.under(policy("out", shop, egress=[])):
            wait_for(lambda: not resolves())
            scene.set_policies([policy("out", shop, egress=[to_dns])])
            wait_for(resolves)
            # The lab's CoreDNS is no pod, so it has no slice of its own.
            listed = {"addressType": "IPv4", "endpoints": [{"addresses": ["10.42.200.1"]}]}
            of_dns = resource("discovery.k8s.io/v1", "EndpointSlice", "dns", **listed)
            of_dns["metadata"]["labels"] = {"k8s-app": "kube-dns"}
            scene.consumer.apply(of_dns, namespace="kube-system")
            for cidr, allowed in (("10.9.0.0/16", False), ("10.0.0.0/8", True)):
                rule = {"to": [{"ipBlock": {"cidr": cidr}}]}
                scene.set_policies([policy("out", shop, egress=[rule])])
                wait_for(lambda allowed=allowed: resolves() == allowed)

    def test_a_pod_that_may_reach_only_the_api_needs_no_dns_for_that(self, scene):
        shop, server = scene.offloaded[0], scene.consumer.servers[0]
        rule = {"to": [{"ipBlock": {"cidr": f"{server.ip}/32"}}]}
        operator = scene.pods["far-web"]._replace(name="far-operator")
        handshake = (
            "import os, socket, ssl; host = os.environ['KUBERNETES_SERVICE_HOST']; "
            "ca = '/var/run/secrets/kubernetes.io/serviceaccount/ca.crt'; "
            "sock = socket.create_connection((host, 443), 5); "
            "print(ssl.create_default_context(cafile=ca).wrap_socket(sock, server_hostname=host))"
        )
        with scene.under(policy("out", shop, egress=[rule])):
            wait_for(lambda: any("egress.out" in each for each in scene.written(scene.provider)))
            scene.create(operator.name, "shop", {})
            scene.consumer.wait_ready("pod", operator.name, shop)
            assert "SSLSocket" in wait_for(lambda: scene.run(operator, "python", "-c", handshake))
            copy = scene.provider.get("pod", operator.name, scene.remote(shop))
            assert copy["spec"]["hostAliases"][0]["hostnames"] == ["kubernetes.default.svc"]
        scene.consumer.delete("pod", operator.name, shop)
        assert "hostAliases" not in scene.provider.get("pod", "far-web", scene.remote(shop))["spec"]

    def test_with_no_gateway_a_policy_that_is_narrowed_or_deleted_frees_its_pods(self, scene):
        shop, edge = scene.offloaded[0], scene.edge
        targets = [(scene.routes["near-home", e], "TCP", 8000) for e in ("near-web", "near-db")]
        wide = policy("guard", shop, ingress=[{"from": [{"podSelector": {}}]}])
        narrow = wide | {"spec": wide["spec"] | {"podSelector": {"matchLabels": DB}}}
        other = narrow | {"metadata": narrow["metadata"] | {"name": "other"}}

        def reaches(*expected):
            wait_for(lambda: scene.answers(scene.pods["near-home"], targets) == list(expected))

        with scene.under(wide, other):
            wait_for(lambda: len(scene.written(scene.consumer)) == 2)
            with stopped(scene.consumer, edge.home, f"vk-{edge.name}-gateway"):
                reaches("", "")
                scene.set_policies([narrow])
                reaches("near-web", "")
                assert len(scene.written(scene.consumer)) == 1
                scene.set_policies([])
                reaches("near-web", "near-db")
        scene.holds([], timeout=90)

    def test_the_gateway_can_write_nothing_but_its_allowances(self, scene):
        name, home, shop = scene.edge.name, scene.edge.home, scene.offloaded[0]
        gateway = acting_as(scene.consumer, token=scene.consumer.token(f"vk-{name}-gateway", home))
        own = {"podSelector": {"matchLabels": {"vk/gateway": name}}}
        own["namespaceSelector"] = {"matchLabels": {NAME: home}}
        prefix = f"vk-{name}-gateway."
        for made, words in (
            (policy("any", shop, ingress=[{"from": [own]}]), "only its own"),
            (policy(prefix + "x", shop, ingress=[{}]), "nothing but"),
            (
                policy(prefix + "x", shop, egress=[{"to": [own, {"podSelector": {}}]}]),
                "nothing but",
            ),
            (
                policy(prefix + "x", "kube-public", ingress=[{"from": [own]}]),
                "offloaded or exposed",
            ),
        ):
            assert words in refusal_of(gateway.create, made)
        with scene.under(policy("deny", shop, **DENY)):
            pair = scene.consumer.client_ca.issue(f"system:node:{name}", ["system:nodes"])
            node = acting_as(scene.consumer, pem=pair.cert.read_bytes() + pair.key.read_bytes())
            for each in (gateway, node):
                assert "only its own" in refusal_of(each.delete, "networkpolicy", "deny", shop)


class TestOwnProvider(Generated, WithAgent, WithNetwork):
    @pytest.fixture(scope="class")
    @classmethod
    def scene(cls, lab):
        with lab.inside(), Installed(lab, "--network", **LIGHT) as edge:
            scene = Scene(edge)
            edge.peer(f"--expose={scene.namespaces['home']}", offload=scene.offloaded)
            scene.start_pods().find_routes()
            yield scene
        wait_for(lambda: scene.written(lab.consumer) == scene.written(lab.provider) == [])

    @pytest.fixture
    def release(self, scene):
        return scene.edge.homes["provider"], scene.edge.name

    def test_the_annotation_lifts_a_deny_all_for_its_own_service_alone(self, scene):
        shop, pods = scene.offloaded[0], scene.pods
        accepted = {"metadata": {"annotations": {"vk/ignore-network-policy": "true"}}}

        def answers(client, *servers):
            targets = [(scene.routes[client, each], "TCP", 8000) for each in servers]
            return scene.answers(pods[client], targets)

        with scene.under(policy("deny", shop, **DENY)) as policies:
            scene.holds(policies)
            report = scene.edge.lab.run("vk", "doctor", scene.edge.name).stdout
            assert f"{shop}/deny" in report, report
            for name in ("near-db", "far-db"):
                scene.consumer.patch("service", name, accepted, shop)
            try:
                wait_for(lambda: answers("far-web", "near-db", "near-web") == ["near-db", ""])
                wait_for(lambda: answers("near-web", "far-db", "far-web") == ["far-db", ""])
            finally:
                for name in ("near-db", "far-db"):
                    scene.consumer.patch("service", name, {"metadata": {"annotations": None}}, shop)


class TestGuest(Generated, WithAgent, WithNetwork):
    @pytest.fixture(scope="class")
    @classmethod
    def scene(cls, lab):
        with lab.inside(), Invited(lab, "--network") as edge:
            scene = Scene(edge)
            edge.invite("--network", f"--offload={scene.offloaded[1]}")
            edge.peer(f"--expose={scene.namespaces['home']}", offload=scene.offloaded)
            scene.start_pods().find_routes()
            yield scene

    @pytest.fixture
    def release(self, scene):
        return scene.edge.release, scene.edge.guest

    def test_a_policy_that_allows_everything_opens_nothing_of_the_providers(self, scene):
        shop, far = scene.offloaded[0], scene.pods["far-web"]
        tenant = scene.provider.create_namespace(f"{shop}-tenant")
        code = scene.consumer.get("configmap", "program", shop)
        original = scene.consumer.get("pod", "near-web", shop)["spec"]
        main = {key: original["containers"][0][key] for key in ("name", "image", "command")}
        main["volumeMounts"] = original["containers"][0]["volumeMounts"][:1]
        spec = {"containers": [main], "volumes": original["volumes"][:1]}
        scene.provider.apply(
            code | {"metadata": {"name": "program"}},
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tenant"}, "spec": spec},
            namespace=tenant,
        )
        address = scene.provider.wait_ready("pod", "tenant", tenant)["status"]["podIP"]
        with scene.under(policy("wide", shop, ingress=[{}], egress=[{}])) as policies:
            wait_for(lambda: any("egress.wide" in each for each in scene.written(scene.provider)))
            scene.holds(policies)
            holds(lambda: scene.answers(far, [(address, "TCP", 8000)]) == [""], 3)
        guest = scene.edge.with_its_token()
        assert "forbidden" in refusal_of(
            guest.create, policy("own", scene.remote(shop), egress=[{}])
        )


class TestWithoutNetwork(Generated):
    @pytest.fixture(scope="class")
    @classmethod
    def scene(cls, lab):
        with lab.inside(), Installed(lab, **LIGHT) as edge:
            scene = Scene(edge)
            edge.peer(offload=scene.offloaded)
            scene.start_pods().find_routes(across=False)
            yield scene
