"""What a real server is hard to make do. A small one on loopback stands in for it."""

import asyncio
import json

import pytest
from aiohttp import web

from corelot.kube.client.api import ApiError, connect, proxy_for
from corelot.kube.client.informer import Informer


def thing(uid, version="1"):
    return {"metadata": {"uid": uid, "resourceVersion": version}}


def page(*things, more=None):
    return web.json_response(
        {"items": things, "metadata": {"resourceVersion": "5", "continue": more}}
    )


def stream(*events):
    return web.Response(
        text="".join(json.dumps({"type": t, "object": o}) + "\n" for t, o in events)
    )


def against(tmp_path, replies, use):
    """Answer each request with the next reply, and return the queries and what `use` gave."""
    queries, replies = [], replies()

    async def answer(request):
        queries.append(dict(request.query))
        return replies.pop(0) if replies else stream()

    async def run():
        runner = web.ServerRunner(web.Server(answer))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        cluster = {"server": "http://{}:{}".format(*runner.addresses[0])}
        document = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "config").write_text(json.dumps(document))
        try:
            async with connect(tmp_path / "config") as api:
                return await use(api, lambda: not replies)
        finally:
            await runner.cleanup()

    return queries, asyncio.run(run())


def busy(seconds="0"):
    return web.json_response({"message": "too many"}, status=429, headers={"Retry-After": seconds})


def test_a_watch_outlasts_overload_an_expired_page_and_a_cut_stream(tmp_path):
    def replies():
        return [
            busy(),
            page(thing("a"), more="next"),
            web.json_response({"message": "expired"}, status=410),
            page(thing("b"), more="next"),
            page(thing("c")),
            stream(
                ("MODIFIED", thing("b", "6")), ("BOOKMARK", {"metadata": {"resourceVersion": "9"}})
            ),
            stream(("DELETED", thing("c", "10"))),
            stream(),
        ]

    async def use(api, is_over):
        seen = []
        task = asyncio.create_task(
            Informer(api, "/things", lambda uid, v: seen.append((uid, bool(v)))).run()
        )
        while not is_over():
            await asyncio.sleep(0.02)
        task.cancel()
        return seen

    queries, seen = against(tmp_path, replies, use)
    assert seen == [("a", True), ("b", True), ("c", True), ("a", False), ("b", True), ("c", False)]
    assert [query.get("resourceVersion") for query in queries[5:8]] == ["5", "9", "10"]


def test_lasting_overload_is_an_error_with_the_servers_words(tmp_path):
    async def use(api, _):
        with pytest.raises(ApiError, match="GET /things: too many"):
            await api.get("/things")

    assert len(against(tmp_path, lambda: [busy() for _ in range(9)], use)[0]) == 5


def test_a_watch_that_misses_its_end_ends_the_others(tmp_path):
    def replies():
        async def silence():
            yield b"\n"
            await asyncio.sleep(1)
            yield b"late\n"

        return [web.Response(body=silence()) for _ in range(2)]

    async def use(api, _):
        watches = (anext(api.lines("/things", {}, s, lambda: None)) for s in (0.3, 600))
        return await asyncio.gather(*watches, return_exceptions=True)

    _, ends = against(tmp_path, replies, use)
    assert [type(each) for each in ends] == [ApiError, ApiError]


def test_an_absent_crd_is_watched_for_and_not_polled(tmp_path):
    def replies():
        absent = web.json_response({"message": "not found"}, status=404)
        return [absent, stream(("ADDED", thing("crd"))), page(thing("a")), stream()]

    async def use(api, is_over):
        seen = []
        informer = Informer(
            api, "/apis/x.io/v1/things", lambda uid, _: seen.append(uid), optional=True
        )
        task = asyncio.create_task(informer.run())
        while not is_over():
            await asyncio.sleep(0.02)
        task.cancel()
        return seen

    queries, seen = against(tmp_path, replies, use)
    assert (queries[1]["fieldSelector"], seen) == ("metadata.name=things.x.io", ["a"])
    assert int(queries[3]["timeoutSeconds"]) <= 30  # So that a dropped watch is soon missed.


@pytest.mark.parametrize(
    ("server", "proxy"),
    [("10.96.0.1:443", None), ("[fd00::1]", None), ("k.internal", None), ("192.0.2.1", "http://p")],
)
def test_no_proxy_takes_names_and_ranges(monkeypatch, server, proxy):
    monkeypatch.setenv("https_proxy", "http://p")
    monkeypatch.setenv("no_proxy", ".internal, 10.96.0.0/12,fd00::/8")
    assert proxy_for(f"https://{server}") == proxy
