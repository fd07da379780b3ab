"""The details in which a Service across the clusters must behave like any other."""

import pytest

from tests.e2e.network.program import HIDDEN_PORT, TALK_PORT
from tests.e2e.network.scene import HTTP, Shell, app_pod, service, web_pod
from tests.lab import pod, unique, wait_for
from tests.policies.support import policy

BRIEF = {"role": "brief"}
LATE_PORT = 7002  # Nothing listens there until a test says so.
UNTIL_RELEASED = ["sh", "-c", "until [ -e /tmp/answer ]; do sleep 0.2; done"]


class LikeAService:
    def test_a_port_refuses_connections_while_nothing_listens_there(self, net, client):
        (shell, server), name = net.ends(client), unique("late")
        ports = {"name": "late", "port": LATE_PORT}, {"name": "open", "port": HIDDEN_PORT}

        def wait_until(outcome):
            wait_for(lambda: shell.call("connects", name, LATE_PORT) == outcome, outcome)

        with net.temporary(service(name, {"pod": server}, *ports)):
            shell.reaches(name, server, port=HIDDEN_PORT)
            wait_until("ConnectionRefusedError")
            with getattr(net, server).calling("listen", LATE_PORT) as finish:
                wait_until("connected")
                finish()
            wait_until("ConnectionRefusedError")

    @pytest.mark.soak
    def test_a_local_traffic_policy_keeps_clients_on_their_own_node(self, net):
        name = unique("local")
        with net.temporary(service(name, {"app": "web"})):
            net.near.reaches(name, "near", "far", "far-2")
            change = {"spec": {"internalTrafficPolicy": "Local"}}
            net.consumer.patch("service", name, change, net.namespace)
            net.near.reaches(name, "near")
            net.far.reaches(name, "far", "far-2")

    @pytest.mark.soak
    def test_session_affinity_keeps_a_client_with_one_pod(self, net):
        name = unique("sticky")
        with net.temporary(service(name, {"app": "web"})):
            for shell in (net.near, net.far):
                shell.reaches(name, "near", "far", "far-2")
            change = {"spec": {"sessionAffinity": "ClientIP"}}
            net.consumer.patch("service", name, change, net.namespace)
            for shell in (net.near, net.far):
                seen = wait_for(lambda s=shell: len(seen := s.get(name, count=40)) == 1 and seen)
                assert seen.keys() <= {"near", "far", "far-2"}

    def test_members_of_a_service_with_a_cluster_ip_have_their_names(self, net):
        name = unique("set")
        here, there = f"{name}-0", f"{name}-1"
        members = [
            web_pod(member, {"app": name}, hostname=member, subdomain=name, **spec)
            for member, spec in ((here, {}), (there, net.offloaded))
        ]
        with net.temporary(*members, service(name, {"app": name}, HTTP)):
            for shell in (net.near, net.far):
                shell.reaches(name, here, there)
                for member in (here, there):
                    shell.reaches(f"{member}.{name}", member, port=8000)
            copy = net.provider.get("service", name, net.remote_namespace)
            assert set(net.far.dig(name)) <= set(copy["spec"]["clusterIPs"])
            for member in (here, there):
                (address,) = net.far.dig(f"{member}.{name}")
                assert net.far.dig(f"-x {address}") == [f"{member}.{name}.{net.suffix}."]

    def test_a_member_can_write_its_hosts_file(self, net):
        added = f"{unique('added')}.test"
        net.far.sh(f"echo 127.0.0.1 {added} >>/etc/hosts")
        assert net.far.get(added, 8000) == {"far": 1}


class FirstConnection:
    def test_a_container_reaches_a_service_while_the_next_one_is_still_starting(self, net):
        name = unique("early")
        shared = [{"name": "tmp", "mountPath": "/tmp"}]
        script = "wget -qO /tmp/partial near; mv /tmp/partial /tmp/answer || : >/tmp/answer"
        volumes = [{"name": "tmp", "emptyDir": {}}]
        made = pod(
            name, script, container={"volumeMounts": shared}, volumes=volumes, **net.offloaded
        )
        (main,) = made["spec"]["containers"]
        hook = {"postStart": {"exec": {"command": UNTIL_RELEASED}}}
        slow = pod(name, container={"name": "slow", "volumeMounts": shared, "lifecycle": hook})
        made["spec"]["containers"] = [main, *slow["spec"]["containers"]]
        with net.temporary(made):
            status = net.ready(name)["status"]
            assert Shell(net.provider, net.remote_namespace, name).sh("cat /tmp/answer") == "near"
            assert "initContainerStatuses" not in status

    @pytest.mark.parametrize("protocol", ["TCP", pytest.param("UDP", marks=pytest.mark.soak)])
    def test_a_pod_that_sends_one_message_and_exits_delivers_it(self, net, client, protocol):
        self._deliver(net, client, protocol)

    @pytest.mark.soak
    def test_it_does_so_too_where_a_policy_admits_it_by_its_labels(self, net, client):
        server = net.ends(client)[1]
        rule = {"from": [{"podSelector": {"matchLabels": BRIEF}}]}
        made = policy(unique("brief"), podSelector={"matchLabels": {"pod": server}}, ingress=[rule])
        shell = getattr(net, client)
        with net.temporary(made):
            wait_for(lambda: server not in shell.get(server))
            self._deliver(net, client, "TCP")
        shell.reaches(server, server)

    def _deliver(self, net, client, protocol):
        """Run a pod that sends a message to the other cluster and exits, and await the message."""
        name, server = unique("brief"), net.ends(client)[1]
        # By its address, since a lookup would keep the pod alive until the gateway knows it.
        host = f"${server.upper()}_SERVICE_HOST"
        kind = {"TCP": "SOCK_STREAM", "UDP": "SOCK_DGRAM"}[protocol]
        send = (
            "import _socket as s, sys; family = s.AF_INET6 if ':' in sys.argv[1] else s.AF_INET; "
            f"c = s.socket(family, s.{kind}); c.connect((sys.argv[1], {TALK_PORT})); "
            f"c.send(b'note {name}' + bytes([10]))"
        )
        command = ["sh", "-c", f'exec python -IS -c "$0" {host}', send]
        spec = net.offloaded if client == "far" else {}
        with net.temporary(app_pod(name, command, BRIEF, restartPolicy="Never", **spec)):
            net.consumer.wait_phase(name, "Succeeded", net.namespace)
            notes = getattr(net, server).get
            wait_for(lambda: name in str(notes("localhost", 8000, path="/notes")), timeout=30)
