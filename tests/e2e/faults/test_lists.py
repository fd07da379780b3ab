"""Lists that the server cannot give, or will not give yet."""

import time

import pytest

from tests.e2e import odd
from tests.e2e.caches import connect, names, running, until
from tests.e2e.faults.proxies import Meddler
from tests.lab.manifests import resource, unique
from vk.kube.cache import Cache
from vk.kube.errors import ApiError, IncompleteList, KubeError
from vk.kube.resources import SECRETS


@pytest.fixture
def spoil(lab, consumer, namespace):
    """`spoil()` makes the namespace's Secret `odd` one that the server cannot encode as JSON."""
    if lab.options.datastore != "etcd":
        pytest.skip("writes to etcd itself")

    def store(fields):
        key = f"/registry/secrets/{namespace}/odd"
        consumer.datastore.put(key.encode(), odd.secret("odd", namespace, fields))

    yield lambda: store(b"{not JSON")
    store(b"{}")


async def test_an_object_that_the_server_cannot_encode_costs_only_itself(
    consumer, namespace, spoil, caplog
):
    def create(name, size=1):
        consumer.create(resource("v1", "Secret", name, namespace, stringData={"a": "x" * size}))

    # Once the server has sent some of a list, it can no longer answer with an error status.
    create("large", 500_000)
    create("near", 5000)
    create("odd")
    async with connect(consumer) as api:
        cache = Cache(api, SECRETS, namespace)
        async with running(cache):
            await cache.synced.wait()
            spoil()
            create("plain")
            await until(lambda: "plain" in names(cache))
            assert names(cache) == {"large", "near", "odd", "plain"}
            assert f"cannot read {namespace}/odd" in caplog.text
            for selector in ("", "metadata.name!=large"):
                with pytest.raises(IncompleteList, match=f"read odd among .*{namespace}"):
                    await api.items(SECRETS.at(namespace), {"fieldSelector": selector})
            with pytest.raises(KubeError):
                await api.find(SECRETS.at(namespace, "odd"))


async def test_an_unreadable_object_stays_cached_and_its_deleted_namesake_does_not(
    consumer, namespace, spoil
):
    other = consumer.create_namespace(unique("other"))
    for each in (namespace, other):
        consumer.create(resource("v1", "Secret", "odd", each))
    async with connect(consumer) as api:
        cache = Cache(api, SECRETS)
        async with running(cache):
            await cache.synced.wait()
        assert (other, "odd") in cache
        spoil()
        consumer.delete("secret", "odd", other)
        async with running(cache):
            await until(lambda: (other, "odd") not in cache)
            consumer.create(resource("v1", "Secret", "later", other))
            await until(lambda: (other, "later") in cache)
        assert (namespace, "odd") in cache
    consumer.delete("namespace", other)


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
