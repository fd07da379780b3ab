"""Ingress controllers, which read a Service's EndpointSlices themselves."""

import http.client
import threading
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from tests.e2e.network.program import TIMEOUT
from tests.e2e.network.scene import HTTP, app_pod, controller, service, web_pod
from tests.e2e.peering.support import names
from tests.lab import ingress_nginx, traefik, unique, wait_for
from tests.lab.manifests import resource

# 8080 is also a port of the gateway's own.
NUMERIC = [{"name": "http", "port": 80, "targetPort": 8000}, {"name": "admin", "port": 8080}]
# As on a real node, a pod must serve on until the ingress controller has heard that it is stopping.
LINGER = {"lifecycle": {"preStop": {"exec": {"command": ["sleep", "10"]}}}}
KEEPS_CONNECTIONS = """
import http.server, os, signal, socket, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
class Name(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        name = socket.gethostname()
        head = f"HTTP/1.1 200 OK\\r\\nContent-Length: {len(name)}\\r\\n\\r\\n"
        self.wfile.write((head + name).encode())
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.3)
        self.do_GET()
http.server.ThreadingHTTPServer(("", 8000), Name).serve_forever()
"""


def ingress(name):
    """Leads the requests for the host NAME to that Service's port `http`."""
    backend = {"service": {"name": name, "port": {"name": "http"}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    rules = [{"host": name, "http": {"paths": paths}}]
    return resource("networking.k8s.io/v1", "Ingress", name, spec={"rules": rules})


@contextmanager
def through_traefik(net, *services):
    """Yields a function that sends requests for a Service, and counts the answers and errors."""

    def request(host, body):
        try:
            with closing(http.client.HTTPConnection(*address, TIMEOUT)) as connection:
                connection.request("POST" if body else "GET", "/", body, {"Host": host})
                answer = connection.getresponse()
                return answer.read().decode().strip() if answer.status == 200 else answer.status
        except OSError as error:
            return type(error).__name__

    def get(host, count, body=None):
        with net.lab.inside():
            return Counter(request(host, body) for _ in range(count))

    with (
        net.temporary(*map(ingress, services)),
        traefik.running(net.lab, net.namespace) as address,
    ):
        yield get


def wait_until_just(pods, get, host):
    def check():
        seen = get(host, 3 * len(pods))
        assert seen.keys() == set(pods), seen
        return True

    wait_for(check, f"Traefik to reach just {pods}")


def is_fair(seen):
    share = seen.total() / len(seen)
    return all(share / 2 <= count <= share * 2 for count in seen.values())


@contextmanager
def steady_load(get, host, body=None):
    """Yields the answers to the requests that are sent during the block."""
    seen, done = Counter(), threading.Event()

    def send():
        while not done.wait(0.02):
            seen.update(get(host, 1, body))

    (thread := threading.Thread(target=send)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


class Controllers:
    def test_traefik_and_ingress_nginx_reach_each_pod_and_nothing_else(self, net):
        numeric, long = unique("numeric"), unique("long").ljust(63, "g")
        wanted = {"web": ["far", "far-2", "near"], long: ["far", "far-2", "near"]}
        wanted[numeric] = ["far", "near"]

        def nginx_dials_each_pod_once(name):
            found = net.consumer.get("service", name, net.namespace)
            slices = net.consumer.list("endpointslice", net.namespace)
            upstreams = [e for e in ingress_nginx.upstreams(found, "http", slices) if "." in e[0]]
            answers = [pod for each in upstreams for pod in net.near.get(*each, timeout=3)]
            assert sorted(answers) == wanted[name], upstreams
            return True

        with (
            net.temporary(
                service(numeric, {"member": "true"}, *NUMERIC), service(long, {"app": "web"}, HTTP)
            ),
            through_traefik(net, *wanted) as get,
        ):
            for name, pods in wanted.items():
                wait_until_just(pods, get, name)
                wait_for(lambda name=name: nginx_dials_each_pod_once(name))
            net.near.reaches(numeric, "far", "near")


class UnderLoad:
    @pytest.mark.parametrize("ports", [[HTTP], NUMERIC], ids=["one port", "two ports"])
    def test_traefik_is_fair_and_fails_no_request_in_a_rolling_update(self, net, ports):
        name = unique("shop")
        here, there = f"{name}-here", f"{name}-there"

        def deployment(own, replicas, **spec):
            labels = {"app": name, "part": own}
            pod = web_pod(own, labels, LINGER, terminationGracePeriodSeconds=30, **spec)
            return controller("Deployment", pod, replicas)

        def pods():
            return names(net.consumer.list("pod", net.namespace, labels=f"app={name}"))

        objects = deployment(here, 2), deployment(there, 10, **net.offloaded)
        with (
            net.temporary(*objects, service(name, {"app": name}, *ports)),
            through_traefik(net, name) as get,
        ):
            old = wait_for(lambda: len(pods()) == 12 and pods())
            wait_until_just(old, get, name)
            shares = get(name, 1200)
            print(f"1,200 requests: {sorted(shares.values())}")
            assert shares.keys() == old and is_fair(shares), shares
            with steady_load(get, name) as seen:
                net.kubectl("rollout", "restart", "deployment", here, there)
                wait_for(lambda: not pods() & old, "the old pods to go", timeout=300)
                wait_until_just(pods(), get, name)
            print(f"{seen.total()} requests during the rolling update")
            assert all(str(each).startswith(name) for each in seen), seen

    def test_a_rollout_of_the_gateways_fails_no_request_on_kept_connections(self, net):
        name = unique("kept")
        probe = {"readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}}
        command = ["python", "-c", KEEPS_CONNECTIONS]
        pod = app_pod(name, command, {"app": name}, probe, **net.offloaded)
        with (
            net.temporary(pod, service(name, {"app": name}, *NUMERIC)),
            through_traefik(net, name) as get,
        ):
            wait_until_just([name], get, name)
            old = {side: names(net.gateways(side)) for side in net.homes}
            # Traefik would repeat a GET that fails. The server is nearly always at work on a POST.
            with steady_load(get, name, b"order") as seen:
                for side, home in net.homes.items():
                    restart = "rollout", "restart", f"deployment/vk-{net.name}-gateway"
                    getattr(net, side).kubectl("--namespace", home, *restart)
                for side, home in net.homes.items():
                    for gateway in old[side]:
                        getattr(net, side).wait_gone("pod", gateway, home, timeout=240)
            print(f"{seen.total()} requests during the rollouts")
        net.settle()
        assert list(seen) == [name], seen
