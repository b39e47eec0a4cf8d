"""Histograms and probes, against servers on loopback."""

import asyncio
import math
import time
from contextlib import suppress

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from corelot.advise.usage import Usage
from corelot.agent.latency import histogram, probe
from corelot.agent.latency.histogram import HistogramSource, read_buckets
from corelot.agent.latency.probe import ProbeSource
from corelot.agent.latency.watched_service import WatchedService
from corelot.cli.views.latency import latency_line
from corelot.model.errors import CorelotError
from corelot.model.workload import LatencyTarget


def page(fast, slow):
    return b'HTTP/1.0 200 OK\r\n\r\nt_bucket{le="0.002"} %d\nt_bucket{le="+Inf"} %d\n' % (
        fast,
        fast + slow,
    )


def run(source_at, answers, until, is_urgent=True):
    """Each connection gets the next answer, and the last is repeated. None is silence."""
    answers, asked = list(answers), []

    async def serve(reader, writer):
        with suppress(ConnectionError, asyncio.CancelledError):
            asked.append(await reader.read(4096))
            answer = answers.pop(0) if answers[1:] else answers[0]
            if answer is None:
                await reader.read()
            else:
                writer.write(answer() if callable(answer) else answer)
                await writer.drain()
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            source = source_at(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            source.is_urgent = is_urgent
            task = asyncio.create_task(source.run())
            async with asyncio.timeout(20):
                while not until(source) and not task.done():
                    await asyncio.sleep(0.002)
            assert task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            return source, asked

    return asyncio.run(main())


def first_wait(module, source_at, answers, monkeypatch):
    """Return how long a source that is not urgent waits, once it has counted some requests."""
    sources, waits = [], []

    async def wait(seconds):
        waits.extend([seconds] * bool(sources[0].total))
        await asyncio.sleep(0.001)

    monkeypatch.setattr(module, "next_multiple", wait)
    run(lambda at: sources.append(source_at(at)) or sources[0], answers, lambda _: waits, False)
    return waits[0]


def scraping(seconds=0.002):
    return lambda at: HistogramSource(
        LatencyTarget(seconds=seconds, metrics=f"http://{at}/metrics", histogram="t")
    )


def probing(url, seconds=0.1):
    return lambda at: ProbeSource(LatencyTarget(seconds=seconds, probe=url.format(at)))


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(histogram, "_SCRAPE_SECONDS", 0.02)
    monkeypatch.setattr(probe, "_CALM_SECONDS", 1 / 100)


def test_buckets_are_added_up_over_labels_whatever_those_hold():
    registry = CollectorRegistry()
    ours = Histogram("t_ms", "", ["path"], buckets=[1, 5], registry=registry)
    Histogram("other_t_ms", "", buckets=[1], registry=registry).observe(0)
    for path, value in (("/", 0.5), ('x",le="9"} 7\n\\', 3), ("/", 9)):
        ours.labels(path).observe(value)
    assert read_buckets(generate_latest(registry), "t_ms") == {0.001: 1, 0.005: 2, math.inf: 3}


def test_an_edge_that_some_series_lack_is_left_out():
    series = {"a": ("0.001", "0.005", "+Inf"), "b": ("5e-3", "0.1", "+Inf")}
    lines = (f't_bucket{{s="{s}",le="{e}"}} 7\n' for s, edges in series.items() for e in edges)
    assert read_buckets("".join(lines).encode(), "t") == {0.005: 14, math.inf: 14}


def test_requests_beyond_the_last_bucket_show_as_above_a_target_on_its_edge():
    service = WatchedService(source := scraping()("127.0.0.1:1"))
    source.total.update({0.002: 1, math.inf: 50})
    service.read(1, Usage())
    entry = service.latency_entry()
    assert entry["current"] > entry["target"]
    assert latency_line(entry).plain == "▅ p99 over 2ms, target 2ms"


@pytest.mark.parametrize(
    "line",
    [
        b't_bucket{le="x"} 1',
        b't_bucket{le="+Inf"} NaN',
        b"<html>",
        pytest.param(b't_bucket{le="+Inf"} 1\n' * 10_001, id="too many"),
    ],
)
def test_a_page_without_sound_buckets_is_refused(line):
    with pytest.raises(CorelotError, match=r"\bt\b"):
        read_buckets(line, "t")


def test_only_new_requests_count_and_a_reset_is_reported_and_left_out():
    problems = set()

    def is_over(source):
        problems.add(source.problem)
        return source.total.total() > 11 and not source.problem

    source, _ = run(scraping(), [page(1000, 50), page(1010, 51), page(3, 0), page(7, 2)], is_over)
    assert (source.total, source.problem) == ({0.002: 14, math.inf: 3}, "")
    assert any("was reset" in problem for problem in problems)


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n", "follows no redirect"),
        (lambda: b"HTTP/1.0 200 OK\r\n\r\n" + b"#" * (5 << 20), "larger than 4Mi"),
        (b"HTTP/1.0 200 OK\r\n\r\nup 1\n", "has no histogram t"),
        (b"-ERR what\r\n", "its answer is broken HTTP"),
        (None, "does not answer in 1 s"),
    ],
    ids=["redirect", "huge", "another page", "no HTTP", "silence"],
)
def test_a_page_that_cannot_be_used_is_reported(answer, problem):
    source, asked = run(scraping(), [answer], lambda s: s.problem)
    assert problem in source.problem
    # The next scrape may have connected, and been cancelled before it asked for anything.
    assert {request.split()[1] for request in asked if request} == {b"/metrics"}


def test_a_target_below_every_bucket_is_reported():
    source, _ = run(scraping(0.001), [page(1, 1)], lambda s: s.problem)
    assert "no bucket ends at or below the target, 1ms" in source.problem


@pytest.mark.parametrize(
    ("url", "answer", "request_begins"),
    [
        ("http://{}/health?x=1", b"HTTP/1.1 302 Found\r\n\r\n", b"GET /health?x=1 HTTP/1.1\r\n"),
        ("redis://{}", b"+PONG\r\n", b"PING\r\n"),
        ("redis://{}", b"-NOAUTH Authentication required.\r\n", b"PING\r\n"),
        ("tcp://{}", b"", b""),
    ],
)
def test_a_probe_times_the_answer(url, answer, request_begins):
    def late():
        time.sleep(0.15)
        return answer

    source, asked = run(probing(url), [late], lambda s: s.total)
    assert 0.15 <= min(source.total) < math.inf
    assert asked[0].startswith(request_begins)


@pytest.mark.parametrize(("delay", "interval"), [(0, "_CALM_SECONDS"), (0.6, "_ALERT_SECONDS")])
def test_a_slow_answer_brings_the_next_probes_sooner(delay, interval, monkeypatch):
    waited = first_wait(
        probe, probing("tcp://{}", 0.5), [lambda: time.sleep(delay) or b""], monkeypatch
    )
    assert waited == getattr(probe, interval)


@pytest.mark.parametrize(("slow", "interval"), [(4, "_CALM_SECONDS"), (6, "_SCRAPE_SECONDS")])
def test_a_page_is_read_half_as_often_while_few_requests_are_slow(slow, interval, monkeypatch):
    waited = first_wait(histogram, scraping(), [page(0, 0), page(1000, slow)], monkeypatch)
    assert waited == getattr(histogram, interval)


@pytest.mark.parametrize(
    ("url", "answer", "problem"),
    [
        ("http://{}", b"HTTP/1.1 503 Busy\r\n\r\n", "status 503"),
        ("http://{}", b"SSH-2.0\r\n", "not HTTP"),
        ("redis://{}", b"-LOADING\r\n", "answers PING with '-LOADING"),
    ],
)
def test_a_probe_with_a_wrong_answer_is_reported_and_not_counted(url, answer, problem):
    source, _ = run(probing(url), [answer], lambda s: s.problem)
    assert (problem in source.problem, source.total) == (True, {})
