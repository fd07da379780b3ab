"""Serves one supervisor. Its argument is a JSON file of settings, written by `Server`."""

import asyncio
import json
import logging
import ssl
import sys
from pathlib import Path
from types import SimpleNamespace

import h11
import uvloop

import tunnel
from tests.lab.network import host_port
from tests.lab.supervisor import wire
from tests.lab.supervisor.apiserver import PORT, Apiserver
from tests.lab.supervisor.callers import Authenticator, Refusal
from tests.lab.supervisor.routing import Routes

log = logging.getLogger("supervisor")

X509_V_FLAG_NO_CHECK_TIME = 0x200000
DIAL_SECONDS = 30
NODE_PREFIX = "system:node:"


class Supervisor:
    def __init__(self, settings):
        self.settings = settings
        self.prefix = f"/v1-{settings.distro}/"
        self.apiserver = Apiserver(settings.apiserver, settings.pki)
        self.routes = Routes(settings.distro, settings.real_nodes, settings.loopback)
        self.tunnels = tunnel.Server(tunnel.Limits(streams=100_000))
        self.sessions = []
        client_ca = self.apiserver.client_ca.certificate()
        self.callers = Authenticator(
            settings.distro, settings.password, client_ca, self.apiserver.review_token
        )

    async def run(self):
        settings = self.settings
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.cert, settings.key)
        # k3s accepts any certificate in the handshake and answers a bad one with 401. OpenSSL
        # cannot be told to, so it trusts every authority in the lab and ignores dates.
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags |= X509_V_FLAG_NO_CHECK_TIME
        for authority in settings.known_authorities:
            context.load_verify_locations(authority)
        port = await asyncio.start_server(
            self.serve, settings.listen, settings.port, ssl=context, limit=wire.CHUNK, backlog=1024
        )
        async with port, await asyncio.start_unix_server(self.list_sessions, settings.sessions):
            await self.apiserver.watch_nodes(self.routes.observe)

    def list_sessions(self, reader, writer):
        writer.write(json.dumps(self.sessions).encode())
        writer.close()

    async def serve(self, reader, writer):
        try:
            wire.keep_last_bytes(writer)
            certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
            request = await wire.Request(reader).read_head()
            if not self.is_own(request):
                request = await self.pass_to_apiserver(request, certificate, reader, writer)
            if request:
                await self.serve_own(request, certificate, reader, writer)
        except Refusal as refusal:
            log.info("%s to %s: %s", refusal.status, writer.get_extra_info("peername"), refusal)
            wire.refuse(writer, refusal.status, str(refusal))
        except (OSError, RuntimeError, h11.RemoteProtocolError, tunnel.HandshakeError):
            pass  # The peer left, or has been answered.
        finally:
            writer.close()

    def is_own(self, request):
        return (
            self.settings.distro == "rke2"
            or request.method == "CONNECT"
            or request.path in ("/ping", "/cacerts")
            or request.path.startswith(self.prefix)
        )

    async def pass_to_apiserver(self, request, certificate, reader, writer):
        """Relay requests until the connection ends, or one is the supervisor's own: return that."""
        caller = self.callers.from_certificate(certificate)
        upstream_reader, upstream = await self.apiserver.connect_as(caller)
        wire.keep_last_bytes(upstream)
        answers = asyncio.create_task(wire.copy(upstream_reader, writer))
        try:
            while not self.is_own(request):
                if caller != self.callers.from_certificate(certificate):
                    raise Refusal(401, "Unauthorized")  # It expired on this connection.
                beyond = await request.pass_on(upstream)
                if "upgrade" in request.headers:
                    upstream.write(beyond)
                    await wire.copy(reader, upstream)
                    return None
                request = await wire.Request(reader, beyond).read_head()
            return request
        finally:
            answers.cancel()
            upstream.close()

    async def serve_own(self, request, certificate, reader, writer):
        public = {"/ping": "pong", "/cacerts": self.apiserver.server_ca.cert.read_text()}
        if request.path in public:
            return wire.answer(writer, 200, public[request.path])
        if request.method != "CONNECT" and not request.path.startswith(self.prefix):
            raise Refusal(404, "page not found")
        caller = await self.callers.identify(request.headers.get("authorization", ""), certificate)
        if request.method == "CONNECT":
            caller.require("system:masters")
            return await self.relay(request, reader, writer)
        if request.path == f"{self.prefix}connect":
            caller.require("system:nodes")
            return await self.hold_session(caller, request, writer)
        caller.require(f"{self.settings.distro}:agent", "system:nodes", "system:bootstrappers")
        return wire.answer(
            writer, 200, await self.for_agents(request.path.removeprefix(self.prefix))
        )

    async def for_agents(self, name):
        match name:
            case "apiservers":
                return [host_port(ip, PORT) for ip in await self.apiserver.addresses()]
            case "config":
                mode = "agent" if self.settings.egress else "disabled"
                ports = {"SupervisorPort": self.settings.port, "HTTPSPort": PORT}
                return {"EgressSelectorMode": mode, **ports}
            case "client-ca.crt" | "server-ca.crt":
                return Path(self.settings.pki, name).read_text()
            case "readyz":
                return "ok"
        raise Refusal(404, "page not found")

    async def hold_session(self, caller, request, writer):
        if not caller.name.startswith(NODE_PREFIX):
            raise Refusal(401, "failed authentication")
        node = caller.name.removeprefix(NODE_PREFIX)
        session = await self.tunnels.accept(node, writer.transport, request.raw)
        log.info("Handling backend connection request [%s]", node)
        self.sessions.append(node)
        try:
            await session.wait_closed()
        finally:
            self.sessions.remove(node)
            log.info("The session of %s ended", node)

    async def relay(self, request, reader, writer):
        early = await request.pass_on()
        host, _, port = request.target.rpartition(":")
        try:
            backend = await self.dial(self.routes.route(host.strip("[]"), int(port)))
        except (OSError, ValueError, tunnel.NoSession, tunnel.DialRefused) as error:
            raise Refusal(502, str(error)) from None
        # Go's server announces chunks here, and then sends raw bytes.
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        backend[1].write(early)
        await wire.splice((reader, writer), backend)

    async def dial(self, route):
        if route.tunnel and (not route.direct or self.tunnels.has_session(route.tunnel)):
            end = await self.tunnels.dial(route.tunnel, "tcp", host_port(route.host, route.port))
            return await asyncio.open_connection(sock=end, limit=wire.CHUNK)
        async with asyncio.timeout(DIAL_SECONDS):
            return await asyncio.open_connection(route.host, route.port, limit=wire.CHUNK)


async def main():
    settings = json.loads(Path(sys.argv[1]).read_text())
    await Supervisor(SimpleNamespace(**settings)).run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    uvloop.run(main())
