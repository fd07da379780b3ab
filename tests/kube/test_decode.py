"""Reading answers, whatever is in them and however large they are."""

import asyncio
import json
from email.utils import formatdate
from time import time

import pytest

from vk.kube import bodies, paging
from vk.kube.cache import MIN_WATCH_SECONDS, WATCH_SECONDS, next_watch_timeout
from vk.kube.decode import decode
from vk.kube.errors import MAX_RETRY_AFTER, ApiError

# Text that looks like the part to be cut out must stay as it is.
PLAIN = {
    "metadata": {"name": "odd", "labels": {"managedFields": "x"}},
    "data": {'a,"managedFields': ['{"managedFields":[{ \\'], "b": "]}"},
}


def with_fields(raw):
    entry = b'"managedFields":[{"manager":"]\\\\","fieldsV1":' + raw + b'}],"name"'
    return json.dumps(PLAIN).encode().replace(b'"name"', entry)


@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(b"{}", id="ordinary"),
        pytest.param(b'{"f:a":' * 900 + b"{}" + b"}" * 900, id="900 deep"),
        pytest.param(b'{"f:a":' * 10_000 + b"{}" + b"}" * 10_000, id="10,000 deep"),
        pytest.param(b"[" * 5000 + b"]" * 5000, id="arrays"),
        pytest.param(b'{"f:\\ud800":{}}', id="lone surrogate"),
        pytest.param(b'{"f:\xff\\"]":{}}', id="not UTF-8"),
        pytest.param(b'{"f:a":1e999}', id="huge number"),
    ],
)
def test_objects_lists_and_events_are_read_without_their_managed_fields(raw):
    obj = with_fields(raw)
    assert decode(obj) == PLAIN
    assert decode(b'{"items":[%s,%s]}' % (obj, obj)) == {"items": [PLAIN, PLAIN]}
    assert decode(b'{"type":"ADDED","object":%s}' % obj) == {"type": "ADDED", "object": PLAIN}


def test_unreadable_managed_fields_cost_no_other_object_its_own():
    deep = with_fields(b"[" * 5000 + b"]" * 5000)
    items = decode(b'{"items":[%s,%s]}' % (deep, with_fields(b"{}")), managed_fields=True)["items"]
    assert [bool(each["metadata"]["managedFields"]) for each in items] == [False, True]


@pytest.mark.parametrize("data", [b"", b"[]", b"<html>", b'{"a":{"managedFields":[{"b":"'])
def test_what_is_no_object_is_refused(data):
    with pytest.raises(ValueError):
        decode(data)


def test_an_error_in_the_middle_of_a_list_does_not_quote_the_list():
    body = b'{"kind":"SecretList","items":[{"data":"hidden"},{"kind":"Status","message":"json"}\n'
    assert str(ApiError("consumer", 500, body)) == "the consumer answered 500: json"


@pytest.mark.parametrize(
    ("header", "details", "seconds"),
    [
        ("", None, 0),
        ("45", None, 45),
        ("", {"retryAfterSeconds": 8}, 8),
        ("9" * 5000, None, MAX_RETRY_AFTER),
        ("-1", None, 0),
        ("soon", None, 0),
        (formatdate(0, usegmt=True), None, 0),
        (formatdate(time() + 10**6, usegmt=True), None, MAX_RETRY_AFTER),
    ],
    ids=range(8),
)
def test_retry_after_comes_from_the_header_or_the_status(header, details, seconds):
    body = json.dumps({"message": "wait", "details": details}).encode()
    assert ApiError("provider", 429, body, header).retry_after == seconds


def test_pages_grow_for_small_objects_and_shrink_for_large_ones():
    assert paging.next_size(64, 64 * 5000) == paging.PAGE_SIZE
    assert paging.next_size(1, 500) == 4
    assert paging.next_size(3, 3 * 1_390_000) == 2
    assert paging.next_size(1, 9_000_000) == 1


def test_watches_are_kept_shorter_than_a_balancer_lets_them_live():
    assert next_watch_timeout(WATCH_SECONDS, 50, cut=True) == 40
    assert next_watch_timeout(40, 21, cut=True) == MIN_WATCH_SECONDS
    assert next_watch_timeout(40, 30, cut=False) == 41
    assert next_watch_timeout(WATCH_SECONDS, 0.1, cut=True) == WATCH_SECONDS


class Stream:
    def __init__(self, *chunks):
        self.chunks = asyncio.Queue()
        for chunk in chunks:
            self.chunks.put_nowait(chunk)

    async def read_some(self):
        return await self.chunks.get()


async def test_lines_are_whole_wherever_the_chunks_end():
    stream = Stream(b"a", b"b\nc\n", b"d", b"\ne", b"")
    assert [line async for line in bodies.Reader().lines(stream)] == [b"ab", b"c", b"d"]


async def test_only_a_few_large_bodies_are_gathered_at_once_and_small_ones_never_wait():
    reader, large = bodies.Reader(), bytes(bodies.SMALL + 1)
    streams = [Stream(large, b"more") for _ in range(bodies.LARGE_AT_ONCE * 3)]
    async with asyncio.TaskGroup() as group:
        reads = [group.create_task(reader.whole(each, 1 << 20)) for each in streams]
        await asyncio.sleep(0)
        assert sum(each.chunks.empty() for each in streams) == bodies.LARGE_AT_ONCE
        assert await reader.whole(Stream(b"small", b""), 100) == b"small"
        for each in streams:
            each.chunks.put_nowait(b"")
    assert {read.result() for read in reads} == {large + b"more"}
    with pytest.raises(bodies.TooLarge):
        await reader.whole(Stream(large), 100)


async def test_lists_that_hang_hold_up_another_only_briefly(monkeypatch):
    asked = []

    async def read(method, path, **options):
        asked.append(path)
        if path == "hangs":
            await asyncio.Event().wait()
        return b'{"metadata":{},"items":[]}'

    monkeypatch.setattr(paging, "SLOW_PAGE", 0.05)
    pager = paging.Pager("provider", read)
    hanging = [asyncio.ensure_future(anext(pager.pages("hangs", {}, decode))) for _ in range(40)]
    await asyncio.sleep(0)
    assert len(asked) == paging.PAGES_AT_ONCE
    assert len([page async for page in pager.pages("answers", {}, decode)]) == 1
    for each in hanging:
        each.cancel()
