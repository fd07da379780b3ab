"""Lists and watches of a real API server. `make soak` also runs these on kine."""

import asyncio
import base64
import logging
import os
import tracemalloc

import pytest

from tests.e2e import odd
from tests.e2e.caches import changes, connect, names, running, until
from tests.lab.manifests import resource
from vk.kube import cache as caching
from vk.kube.cache import Cache, stale
from vk.kube.credentials import Credential
from vk.kube.resources import SECRETS

MIB = 1 << 20


@pytest.fixture
async def api(consumer):
    async with connect(consumer) as api:
        yield api


def secret(name, namespace, **fields):
    return resource("v1", "Secret", name, namespace, **fields)


async def test_an_object_that_trips_one_listener_stops_nothing_else(
    api, consumer, namespace, caplog
):
    cache = Cache(api, SECRETS, namespace)
    cache.listen(lambda old, new: new["data"])
    heard = changes(cache)
    async with running(cache):
        for name in ("odd", "next"):
            consumer.create(secret(name, namespace))
        await until(lambda: sorted(heard) == ["next", "odd"])
    assert "cannot handle a change to odd of the consumer's secrets" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [odd.nested(1100), odd.nested(9999), b'{"f:\xff":{}}'],
    ids=["too deep for orjson", "too deep for the server's watch", "not UTF-8"],
)
async def test_odd_managed_fields_stop_no_reader(api, consumer, namespace, fields):
    cache, path = Cache(api, SECRETS, namespace), SECRETS.at(namespace, "odd")
    async with running(cache):
        await cache.synced.wait()
        body = odd.secret("odd", namespace, fields)
        consumer.request("POST", SECRETS.at(namespace), body, odd.PROTOBUF)
        consumer.create(secret("plain", namespace))
        await until(lambda: names(cache) == {"odd", "plain"})
        assert len(await api.items(SECRETS.at(namespace))) == 2
        assert (await api.metadata(path))["metadata"]["name"] == "odd"
        assert (await api.replace(path, await api.get(path) | {"data": {"a": "YQ=="}}))["data"]
        await until(lambda: "data" in cache.get((namespace, "odd")))
        assert await api.delete(path)
        await until(lambda: names(cache) == {"plain"})


async def test_an_object_that_cannot_be_kept_is_named_and_not_taken_for_absent(
    api, consumer, namespace, caplog
):
    def trim(obj):
        return obj | {"number": int(obj["metadata"]["labels"]["number"])}

    def write(name, number):
        manifest = secret(name, namespace)
        manifest["metadata"]["labels"] = {"number": number}
        consumer.apply(manifest)

    write("spoilt", "1")
    write("never", "x")
    cache = Cache(api, SECRETS, namespace, trim=trim)
    async with running(cache):
        await cache.synced.wait()
        write("spoilt", "x")
        write("next", "2")
        await until(lambda: "next" in names(cache))
    async with running(cache):
        write("last", "3")
        await until(lambda: "last" in names(cache))
        assert cache.lists > 1
        assert cache.get((namespace, "spoilt"))["number"] == 1
        assert cache.unreadable == {(namespace, "spoilt"), (namespace, "never")}
        consumer.delete("secret", "spoilt", namespace)
        await until(lambda: names(cache) == {"next", "last"})
    assert caplog.text.count(f"cannot read {namespace}/spoilt") == 1


async def test_a_list_takes_little_memory_however_large_its_later_objects(api, consumer, namespace):
    for number in range(70):
        consumer.create(secret(f"a{number}", namespace))
    for number in range(30):
        # The zeros shrink a thousand times on the way, and must not be unpacked all at once.
        value = bytes(1_000_000) if number < 26 else os.urandom(1_000_000)
        data = {"value": base64.b64encode(value).decode()}
        consumer.create(secret(f"b{number:02}", namespace, data=data))
    cache = Cache(api, SECRETS, namespace, trim=lambda obj: {"metadata": obj["metadata"]})
    tracemalloc.start()
    try:
        async with running(cache):
            await until(cache.synced.is_set)
            kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(cache) == 100
    assert kept < 2 * MIB
    # orjson reserves twelve times a page's size, and touches little of that.
    assert peak < 64 * MIB


async def test_metadata_comes_without_the_body(api, consumer, namespace):
    made = consumer.create(secret("one", namespace, stringData={"key": "value"}))
    found = await api.metadata(SECRETS.at(namespace, "one"))
    assert found["metadata"]["resourceVersion"] == made["metadata"]["resourceVersion"]
    assert "data" not in found
    assert await api.metadata(SECRETS.at(namespace, "other")) is None


async def test_a_watch_that_runs_its_time_is_resumed_with_no_list(
    api, consumer, namespace, monkeypatch
):
    monkeypatch.setattr(caching, "WATCH_SECONDS", 4)
    monkeypatch.setattr(caching, "MAX_GAP", 60)  # The machine may be slow.
    watch, watches = api.watch, []
    monkeypatch.setattr(api, "watch", lambda *given: watches.append(given) or watch(*given))
    cache = Cache(api, SECRETS, namespace)
    async with running(cache):
        await until(lambda: len(watches) > 1)
        consumer.create(secret("later", namespace))
        await until(lambda: names(cache) == {"later"})
    assert cache.lists == 1


async def test_a_forbidden_cache_is_stale_unless_optional_and_recovers_with_its_right(
    api, consumer, namespace, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(caching, "STALE_AFTER", 1)
    api.access.credentials = Credential(consumer.token("default", namespace))
    needed, optional = Cache(api, SECRETS, namespace), Cache(api, SECRETS, optional=True)
    async with running(needed, optional):
        await until(lambda: needed.forbidden and optional.forbidden and stale())
        assert stale() == [f"the consumer's secrets in {namespace}"]
        assert caplog.text.count("is forbidden") == 2
        grant = f"create rolebinding edit --clusterrole=edit --serviceaccount={namespace}:default"
        await asyncio.to_thread(consumer.kubectl, "-n", namespace, *grant.split())
        await until(lambda: needed.synced.is_set() and not stale())
        assert (needed.forbidden, optional.forbidden) == (False, True)
    assert stale() == []
