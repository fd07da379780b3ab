"""Lists that the server cannot give, or will not give yet."""

import time

import pytest

from tests.e2e import odd
from tests.e2e.caches import connect, names, running, until
from tests.e2e.faults.proxies import Meddler
from tests.lab.manifests import resource
from vk.kube.cache import Cache
from vk.kube.errors import ApiError, IncompleteList, KubeError
from vk.kube.resources import SECRETS


async def test_an_object_that_the_server_cannot_encode_costs_only_itself(
    lab, consumer, namespace, caplog
):
    if lab.options.datastore != "etcd":
        pytest.skip("writes to etcd itself")

    def create(name, size=1):
        consumer.create(resource("v1", "Secret", name, namespace, stringData={"a": "x" * size}))

    def store(fields):
        key = f"/registry/secrets/{namespace}/odd"
        consumer.datastore.put(key.encode(), odd.secret("odd", namespace, fields))

    # Once the server has sent some of a list, it can no longer answer with an error status.
    create("large", 500_000)
    create("near", 5000)
    create("odd")
    async with connect(consumer) as api:
        cache = Cache(api, SECRETS, namespace)
        try:
            async with running(cache):
                await cache.synced.wait()
                store(b"{not JSON")
                create("plain")
                await until(lambda: "plain" in names(cache))
                assert names(cache) == {"large", "near", "odd", "plain"}
                assert f"cannot read {namespace}/odd" in caplog.text
                for selector in ("", "metadata.name!=large"):
                    with pytest.raises(IncompleteList, match=f"read odd among .*{namespace}"):
                        await api.items(SECRETS.at(namespace), {"fieldSelector": selector})
                with pytest.raises(KubeError):
                    await api.find(SECRETS.at(namespace, "odd"))
        finally:
            store(b"{}")


async def test_requests_and_caches_wait_as_long_as_retry_after_says(lab, consumer, namespace):
    asked = {}

    async def throttle_once(call):
        times = asked.setdefault((call.path, call.is_watch), [])
        times.append(time.monotonic())
        if len(times) == 1 and ("/secrets/" in call.path or call.is_watch):
            call.refusal, call.retry_after = 429, 6

    with Meddler(lab, consumer) as meddler:
        meddler.meddle = throttle_once
        async with connect(consumer) as api:
            api.server = api.access.server = meddler.url
            async with running(Cache(api, SECRETS, namespace)):
                with pytest.raises(ApiError) as refusal:
                    await api.get(SECRETS.at(namespace, "hurried"), timeout=6)
                assert refusal.value.retry_after == 6
                assert await api.find(SECRETS.at(namespace, "patient")) is None
                await until(lambda: len(asked[SECRETS.at(namespace), True]) > 1)
    for key in (SECRETS.at(namespace, "patient"), False), (SECRETS.at(namespace), True):
        assert asked[key][1] - asked[key][0] >= 6
