"""Which pods a Service leads to, from each side."""

import json
from contextlib import contextmanager

import pytest

from tests.e2e.network.program import HIDDEN_PORT
from tests.e2e.network.scene import Shell, app_pod, by_hand, controller, service, web_pod
from tests.e2e.peering.support import names
from tests.lab import unique, wait_for
from tests.lab.manifests import condition
from tests.lab.network import host_port

API = """
import http.server, os, redis
class Counter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = f"{os.environ['NODE']} {redis.Redis('redis').incr('visits')}"
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{body}".encode())
http.server.ThreadingHTTPServer(("", 8000), Counter).serve_forever()
"""
NGINX = """
cat >/tmp/nginx.conf <<END
daemon off; user root; events {}
http { server { listen 8000; location / { proxy_pass http://api; } } }
END
exec nginx -e stderr -c /tmp/nginx.conf
"""
HOLD_UNTIL_RELEASED = "until [ -e /tmp/released ]; do sleep 0.2; done"
WHO_AM_I = """
cd /var/run/secrets/kubernetes.io/serviceaccount
echo "Authorization: Bearer $(cat token)" | curl --silent --show-error --fail --max-time 20 \
    --cacert ca.crt --header @- --header 'Content-Type: application/json' \
    --data '{{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}}' \
    https://{host}/apis/authentication.k8s.io/v1/selfsubjectreviews
"""


def on_both_sides(net, labels):
    """The fields that spread pods evenly over the first real node and the virtual one."""
    two = {"key": "kubernetes.io/hostname", "operator": "In"}
    two["values"] = [net.consumer.node.name, net.name]
    required = {"nodeSelectorTerms": [{"matchExpressions": [two]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    spread |= {"whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": labels}}
    toleration = {"key": "vk/virtual-node", "operator": "Exists"}
    return {
        "tolerations": [toleration],
        "topologySpreadConstraints": [spread],
        "affinity": affinity,
    }


def api_user(shell, host="kubernetes.default.svc"):
    return json.loads(shell.sh(WHO_AM_I.format(host=host)))["status"]["userInfo"]["username"]


def leading_to_other(net, name):
    """A Service with no selector, and its slice. That also has a number that is no port."""
    pod = net.consumer.wait_ready("pod", "other", net.other)
    (address,) = [each["ip"] for each in pod["status"]["podIPs"] if "." in each["ip"]]
    ports = [{"name": "http", "port": 8000}, {"name": "odd", "port": 70_000}]
    return by_hand(name, address, ports=ports)


class Reach:
    def test_each_pod_gets_the_same_share_wherever_it_runs(self, net, client):
        seen = getattr(net, client).get("web", count=450)
        # A fair share is 150, give or take 10. A share for each cluster would be 225.
        assert seen.keys() == {"near", "far", "far-2"}
        assert all(100 < count < 200 for count in seen.values()), seen

    def test_an_exposed_service_can_be_reached_and_its_neighbour_cannot(self, net):
        net.far.reaches(f"exposed.{net.other}", "other")
        assert net.far.rcode(f"private.{net.other}.svc.{net.domain}") == "NXDOMAIN"
        address = net.consumer.get("service", "private", net.other)["spec"]["clusterIP"]
        assert "other" not in net.far.get(address, timeout=1)

    def test_traffic_between_offloaded_pods_stays_in_the_provider(self, net):
        (source,) = net.far_2.get("far", path="/source")
        assert source in net.far_2.addresses

    def test_members_of_a_headless_service_answer_on_their_declared_ports(self, net, client):
        shell, member = net.ends(client)
        shell.reaches(f"{member}.peers", member, port=8000)
        assert shell.call("echo", f"{member}.peers", "hello") == [member, "hello"]
        assert shell.call("datagrams", f"{member}.peers", [1]) == [member]
        answers = [name for address in shell.dig("peers") for name in shell.get(address, 8000)]
        assert sorted(answers) == ["far", "near"]

    @pytest.mark.parametrize(
        "host", ["kubernetes.default.svc", "$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT"]
    )
    def test_the_api_is_the_consumers(self, net, host):
        assert api_user(net.far, host) == f"system:serviceaccount:{net.namespace}:default"

    def test_a_services_copy_has_the_consumers_address_if_that_is_free(self, net):
        wanted = net.consumer.get("service", "near", net.namespace)["spec"]["clusterIP"]
        (holder,) = [s for s in net.provider.list("service") if s["spec"]["clusterIP"] == wanted]
        if holder["metadata"]["namespace"] == net.remote_namespace:  # Or another had it first.
            assert net.far.get(wanted) == {"near": 1}


class Endpoints:
    @pytest.mark.parametrize("before", ["external name", "headless", "another address"])
    def test_the_copy_follows_a_service_to_its_new_address(self, net, before):
        def holders(address):
            found = net.provider.list("service")
            return [s["metadata"]["name"] for s in found if s["spec"].get("clusterIP") == address]

        name, selector = unique("moving"), {"pod": "far"}
        external = {"type": "ExternalName", "externalName": "db.example", "ipFamilyPolicy": None}
        first = {
            "external name": external,
            "headless": {"clusterIP": "None"},
            "another address": {},
        }[before]
        with net.temporary(service(name, selector, **first)):
            wait_for(lambda: net.provider.get("service", name, net.remote_namespace))
            if before == "external name":
                change = {"spec": {"type": "ClusterIP", "externalName": None}}
                net.consumer.patch("service", name, change, net.namespace)
            else:
                net.consumer.delete("service", name, net.namespace)
                net.apply(service(name, selector))
            wanted = net.consumer.get("service", name, net.namespace)["spec"]["clusterIP"]
            if wait_for(lambda: holders(wanted)) == [name]:  # Or another had it first.
                wait_for(lambda: net.far.get(wanted, timeout=2) == {"far": 1})

    @pytest.mark.parametrize("kind", ["NodePort", "LoadBalancer"])
    def test_traffic_from_outside_the_consumer_reaches_an_offloaded_pod(self, net, kind):
        name = unique("front")
        with net.temporary(service(name, {"pod": "far"}, type=kind)):
            (port,) = net.consumer.get("service", name, net.namespace)["spec"]["ports"]
            url = f"http://{host_port(net.consumer.node.ip, port['nodePort'])}"
            fetch = ["busybox", "timeout", "3", "busybox", "wget", "-qO-", url]
            assert wait_for(lambda: net.lab.run(*fetch).stdout) == "far"

    @pytest.mark.soak
    def test_readiness_gates_probes_and_termination_count(self, net):
        name, gate = unique("gated"), "example.com/registered"
        container = {
            "readinessProbe": {
                "exec": {"command": ["test", "!", "-e", "/tmp/unwell"]},
                "periodSeconds": 1,
                "failureThreshold": 1,
                "timeoutSeconds": 10,
            },
            "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", HOLD_UNTIL_RELEASED]}}},
        }
        spec = {"readinessGates": [{"conditionType": gate}], "terminationGracePeriodSeconds": 90}
        pod = web_pod(name, {"spare": "true"}, container, **spec, **net.offloaded)
        inside = Shell(net.provider, net.remote_namespace, name)

        def listed():
            labels = f"kubernetes.io/service-name={name}"
            slices = net.consumer.list("endpointslice", net.namespace, labels=labels)
            found = (entry for each in slices for entry in each["endpoints"] or [])
            return [each for each in found if each.get("targetRef", {}).get("name") == name]

        def only(*pods):
            for shell in (net.near, net.far):
                shell.reaches(name, *pods)

        with net.temporary(pod, service(name, {"spare": "true"})):
            net.consumer.wait_phase(name, "Running", net.namespace)
            wait_for(
                lambda: (
                    condition(net.consumer.get("pod", name, net.namespace), "ContainersReady")[
                        "status"
                    ]
                    == "True"
                )
            )
            wait_for(listed)
            net.near.reaches(name, "near")  # A gate holds back only the consumer's traffic.
            opened = {"status": {"conditions": [{"type": gate, "status": "True"}]}}
            net.consumer.patch(
                "pod", name, opened, net.namespace, subresource="status", type="strategic"
            )
            only("near", name)
            inside.sh("touch /tmp/unwell")
            only("near")
            inside.sh("rm /tmp/unwell")
            only("near", name)
            net.consumer.delete("pod", name, net.namespace)
            only("near")
            conditions = listed()[0]["conditions"]
            assert conditions == {"ready": False, "serving": True, "terminating": True}
            inside.sh("touch /tmp/released")
            wait_for(lambda: not listed())

    @pytest.mark.soak
    def test_a_rolling_update_on_either_side_fails_no_request(self, net):
        # As on a real node, a pod must serve on until kube-proxy has heard that it is stopping.
        linger = {"lifecycle": {"preStop": {"exec": {"command": ["sleep", "8"]}}}}
        here, there, objects = unique("here"), unique("there"), []
        for name, spec in ((here, {}), (there, net.offloaded)):
            pod = web_pod(name, {"app": name}, linger, terminationGracePeriodSeconds=30, **spec)
            objects += [controller("Deployment", pod, 1), service(name, {"app": name})]

        def pods(app):
            return names(net.consumer.list("pod", net.namespace, labels=f"app={app}"))

        with net.temporary(*objects):
            old = {app: wait_for(lambda app=app: pods(app)) for app in (here, there)}
            net.far.reaches(here, *old[here])
            net.near.reaches(there, *old[there])
            with net.far.calling("load", here) as out, net.near.calling("load", there) as back:
                net.kubectl("rollout", "restart", "deployment", here, there)
                wait_for(lambda: not any(pods(app) & old[app] for app in old))
                assert out().keys() == old[here] | pods(here)
                assert back().keys() == old[there] | pods(there)

    @pytest.mark.soak
    def test_a_statefulsets_members_find_each_other_before_they_are_ready(self, net):
        name = unique("ring")
        labels, never = {"app": name}, {"readinessProbe": {"tcpSocket": {"port": 1}}}
        pod = web_pod(name, labels, never, **on_both_sides(net, labels))
        ring = controller("StatefulSet", pod, 2, serviceName=name, podManagementPolicy="Parallel")
        port = {"name": "http", "port": 8000}
        headless = service(name, labels, port, clusterIP="None", publishNotReadyAddresses=True)
        with net.temporary(ring, headless):
            members = [f"{name}-0", f"{name}-1"]
            running = [net.consumer.wait_phase(m, "Running", net.namespace) for m in members]
            assert {p["spec"]["nodeName"] for p in running} == {net.name, net.consumer.node.name}
            for member, other in (members, members[::-1]):
                shell = Shell(net.consumer, net.namespace, member)
                fetch = f"timeout 10 wget -qO- {other}.{name}:8000"
                assert wait_for(lambda shell=shell, fetch=fetch: shell.sh(fetch)) == other
                assert shell.sh("hostname -f") == f"{member}.{name}.{net.suffix}"

    @pytest.mark.soak
    def test_nginx_and_redis_serve_an_application_with_replicas_on_both_sides(self, net):
        node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        container = {"env": [node], "readinessProbe": {"tcpSocket": {"port": 8000}}}
        container["readinessProbe"]["periodSeconds"] = 1
        labels, port = {"app": "api"}, {"port": 80, "targetPort": 8000}
        api = app_pod("api", ["python", "-c", API], labels, container, **on_both_sides(net, labels))
        with net.temporary(
            service("redis", {"app": "redis"}, {"port": 6379}),
            service("api", labels, port),
            service("nginx", {"app": "nginx"}, port),
            app_pod("redis", ["redis-server", "--protected-mode", "no"], {"app": "redis"}),
            controller("Deployment", api, 2),
            app_pod("nginx", ["sh", "-c", NGINX], {"app": "nginx"}),
        ):

            def visits():
                answers = [each.split() for each in net.near.get("nginx", count=30)]
                assert {each[0] for each in answers} == {net.name, net.consumer.node.name}, answers
                return sorted(int(count) for _, count in answers)

            counts = wait_for(visits)
            assert counts == list(range(counts[0], counts[0] + 30))

    def test_a_service_without_a_selector_leads_to_its_hand_made_endpoints(self, net):
        name = unique("legacy")
        with net.temporary(*leading_to_other(net, name)):
            net.far.reaches(name, "other")


class NoRoutes:
    def test_an_offloaded_pod_shows_no_address_in_the_consumer(self, net):
        assert "podIP" not in net.consumer.get("pod", "far", net.namespace)["status"]

    def test_a_port_that_nothing_declares_is_not_carried(self, net, client):
        shell, member = net.ends(client)
        assert getattr(net, member).get("localhost", HIDDEN_PORT) == {member: 1}
        assert member not in shell.get(f"{member}.peers", HIDDEN_PORT, timeout=1)

    @pytest.mark.soak
    def test_a_gone_pods_port_is_not_given_to_another(self, net):
        @contextmanager
        def run(name):
            pod = web_pod(name, {"app": name}, **net.offloaded)
            with net.temporary(pod, service(name, {"app": name})):
                net.near.reaches(name, name)
                found = net.slices(name)[0]
                place = found["endpoints"][0]["addresses"][0], found["ports"][0]["port"]
                assert net.near.get(*place) == {name: 1}
                yield place
            wait_for(lambda: not net.slices(name))

        with run(unique("first")) as stale:
            pass
        with run(unique("second")) as fresh:
            assert fresh[1] != stale[1]
            net.near.is_refused(*stale)
