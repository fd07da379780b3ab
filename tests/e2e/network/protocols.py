"""A carried connection behaves like a direct one, whichever side opens it."""

from tests.e2e.network.scene import app_pod, service
from tests.lab import apps, unique, wait_for

ROWS = 20_000


class Protocols:
    def test_the_server_may_speak_first(self, net, client):
        shell, server = net.ends(client)
        assert shell.call("echo", server, "hello") == [server, "hello"]

    def test_an_answer_arrives_after_a_half_close(self, net, client):
        shell, server = net.ends(client)
        assert shell.call("half_close", server, 8 << 20)

    def test_a_reset_arrives_as_a_reset_and_a_close_as_a_close(self, net, client):
        shell, server = net.ends(client)
        assert shell.call("reset_by_server", server) == "ConnectionResetError"
        for abort, seen in ((True, "ConnectionResetError"), (False, "end")):
            shell.call("end_connection", server, abort)
            wait_for(lambda seen=seen: seen in shell.get(server, path="/ending"))

    def test_datagrams_keep_their_bounds(self, net, client):
        shell, server = net.ends(client)
        assert shell.call("datagrams", server, [1, 1200, 0, 9000]) == [server] * 4


class Applications:
    def test_postgresql_serves_the_other_cluster(self, net, client):
        shell, name = getattr(net, client), unique("db")
        user = {"securityContext": {"runAsUser": apps.POSTGRES_UID}}
        placement = net.offloaded if client == "near" else {}
        database = app_pod(name, ["start-postgres"], {"app": name}, user, **placement)
        psql = f"psql --host={name} --username=postgres --quiet -tA --command"
        with net.temporary(database, service(name, {"app": name}, {"port": 5432})):
            wait_for(lambda: shell.sh(f"PGCONNECT_TIMEOUT=3 {psql} 'select 1'"), interval=1)
            shell.sh(f"{psql} 'create table t (n int)'; seq {ROWS} | {psql} 'copy t from stdin'")
            assert shell.sh(f"{psql} 'select n from t'").split() == [
                str(n + 1) for n in range(ROWS)
            ]

    def test_a_stalled_reader_holds_up_no_other_connection(self, net, client):
        shell, server = net.ends(client)
        side = "consumer" if client == "near" else "provider"
        with shell.calling("stall", server, 8) as resume:
            wait_for(lambda: sum(net.metric(side, "vk_gateway_buffered_bytes")))
            assert shell.get(server, count=20) == {server: 20}
            assert shell.call("half_close", server, 4 << 20)
            assert resume() == 8
