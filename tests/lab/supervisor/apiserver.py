"""The stand-in's dealings with the apiserver on its own host."""

import asyncio
import json
from functools import lru_cache
from pathlib import Path

import aiohttp

from tests.lab.pki import Authority, Pair
from tests.lab.supervisor.callers import Caller, Refusal
from tests.lab.supervisor.wire import CHUNK

PORT = 6443


class Apiserver:
    def __init__(self, host, pki):
        self._host = host
        self.server_ca = Authority.at(Path(pki, "server-ca"))
        self.client_ca = Authority.at(Path(pki, "client-ca"))
        self._context_for = lru_cache(maxsize=256)(self._new_context)
        self._http = aiohttp.ClientSession(
            f"https://{host}:{PORT}",
            connector=aiohttp.TCPConnector(
                ssl=self.server_ca.client_context(Pair.at(f"{pki}/admin"))
            ),
            timeout=aiohttp.ClientTimeout(),
            raise_for_status=True,
            read_bufsize=CHUNK,
        )

    async def connect_as(self, caller):
        """TLS ends at the stand-in, so the caller goes on under a new certificate in its name."""
        try:
            context = self._context_for(caller)
            return await asyncio.open_connection(self._host, PORT, ssl=context, limit=CHUNK)
        except OSError:
            raise Refusal(503, "apiserver not ready") from None

    async def review_token(self, token):
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        status = (await self._ask("POST", path, json={"spec": {"token": token}}))["status"]
        user = status.get("user")
        return (
            Caller(user["username"], tuple(user["groups"])) if status.get("authenticated") else None
        )

    async def addresses(self):
        endpoints = await self._ask("GET", "/api/v1/namespaces/default/endpoints/kubernetes")
        subsets = endpoints.get("subsets", [])
        return [each["ip"] for subset in subsets for each in subset["addresses"]]

    async def watch_nodes(self, observe):
        while True:
            try:
                async with self._http.get("/api/v1/nodes?watch=true") as response:
                    async for line in response.content:
                        event = json.loads(line)
                        if event["type"] != "ERROR":
                            observe(event["object"], event["type"] == "DELETED")
            except aiohttp.ClientError:
                await asyncio.sleep(0.2)

    async def _ask(self, method, path, **keywords):
        try:
            async with self._http.request(method, path, **keywords) as response:
                return await response.json()
        except aiohttp.ClientError:
            raise Refusal(503, "apiserver not ready") from None

    def _new_context(self, caller):
        return self.server_ca.client_context(caller and self.client_ca.issue(*caller))
