"""The latency of real requests, from a histogram on the service's Prometheus page."""

import asyncio
import math
import re
import time
from collections import defaultdict
from itertools import pairwise

import aiohttp

from corelot.advise.interference.harm import is_slow
from corelot.agent.latency.source import TIMEOUT_SECONDS, LatencySource, next_multiple
from corelot.model.errors import CorelotError
from corelot.model.quantity import MIB, format_bytes, format_seconds
from corelot.model.workload import LatencyTarget

MAX_PAGE_BYTES, MAX_BUCKETS = 4 * MIB, 10_000
_SCRAPE_SECONDS, _CALM_SECONDS = 1.0, 2.0
_RESET_SCRAPES = 5  # A reset is reported for so long that `status` and a scrape can see it.
_HEADERS = {"Accept": "text/plain", "Accept-Encoding": "identity"}
_UNITS = {"_milliseconds": 1e-3, "_ms": 1e-3, "_microseconds": 1e-6, "_nanoseconds": 1e-9}
_QUOTED = rb'"(?:[^"\\\n]++|\\.)*+"'
# What follows a series' name: the labels before `le`, its value, the other labels, and the count.
_BUCKET = rb'(?:(?! *le=)[^"}\n]++%s,?)*+(?: *le="([^"]*)")?(?:[^"}\n]++|%s)*+\} +(\S+)' % (
    _QUOTED,
    _QUOTED,
)


def read_buckets(page: bytes, name: str) -> dict[float, float]:
    """Return the cumulative counts by edge in seconds, added up over all other labels.

    A page can have many thousands of lines, so this searches it and does not parse it.
    """
    unit = next((size for suffix, size in _UNITS.items() if name.endswith(suffix)), 1.0)
    page, start = b"\n" + page, b"\n%s_bucket{" % name.encode()
    if page.count(start) > MAX_BUCKETS:  # The agent does nothing else meanwhile.
        raise CorelotError(f"{name} has more than {MAX_BUCKETS:,} buckets over all its labels")
    values = defaultdict(list)
    for text, value in re.findall(re.escape(start) + _BUCKET, page):
        values[text].append(value)
    counts: defaultdict[float, list[float]] = defaultdict(list)
    for text, listed in values.items():
        try:
            edge, each = float(text) * unit, list(map(float, listed))
        except ValueError:
            edge, each = math.nan, [0]
        if math.isnan(edge) or min(each) < 0 or not sum(each) < 2**63:
            raise CorelotError(f"a bucket of {name} has no number for its edge or its count")
        counts[edge] += each
    if math.inf not in counts:
        raise CorelotError(f"the page has no histogram {name}")
    # The sum at an edge that some series lack would leave out their requests.
    return {edge: sum(each) for edge, each in counts.items() if len(each) == len(counts[math.inf])}


class HistogramSource(LatencySource):
    """Scrapes the page every second or two, and at each end of a trial's window."""

    KIND = "histogram"

    def __init__(self, target: LatencyTarget) -> None:
        super().__init__(target)
        self._last: dict[float, float] | None = None
        self._session: aiohttp.ClientSession | None = None
        self._scraping = asyncio.Lock()
        self._reset_at = -math.inf

    async def run(self) -> None:
        async with aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
            headers=_HEADERS,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._session:
            while True:
                await self.refresh()
                is_calm = self.is_calm and self.total  # It takes two pages to tell.
                await next_multiple(_CALM_SECONDS if is_calm else _SCRAPE_SECONDS)

    async def refresh(self) -> None:
        async with self._scraping:
            if not self._session or self._session.closed:
                return
            last, self._last = self._last, None
            try:
                self._last = read_buckets(await self._fetch(self._session), self.target.histogram)
                self._count(self._last if last is None else last, self._last)
                is_recent = time.monotonic() - self._reset_at < _RESET_SCRAPES * _SCRAPE_SECONDS
                self.problem = f"{self.target.metrics}: the histogram was reset" * is_recent
            except TimeoutError:
                self.problem = f"{self.target.metrics} does not answer in {TIMEOUT_SECONDS:g} s"
            except (aiohttp.ClientPayloadError, aiohttp.ClientResponseError):
                self.problem = f"cannot read {self.target.metrics}: its answer is broken HTTP"
            except aiohttp.ClientError as error:
                self.problem = f"cannot read {self.target.metrics}: {str(error)[:200]}"
            except CorelotError as error:
                self.problem = f"{self.target.metrics}: {error}"

    async def _fetch(self, session: aiohttp.ClientSession) -> bytes:
        async with session.get(self.target.metrics, allow_redirects=False) as reply:
            if reply.status != 200:
                redirect = ", and corelot follows no redirect" * (300 <= reply.status < 400)
                raise CorelotError(f"it answers with status {reply.status}{redirect}")
            page = bytearray()
            async for chunk in reply.content.iter_any():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    raise CorelotError(f"the page is larger than {format_bytes(MAX_PAGE_BYTES)}")
            return bytes(page)

    def _count(self, before: dict[float, float], now: dict[float, float]) -> None:
        edges, seconds = sorted(now), self.target.seconds
        if is_slow(edges[0], seconds):
            raise CorelotError(f"no bucket ends at or below the target, {format_seconds(seconds)}")
        if before.keys() != now.keys() or any(now[edge] < before[edge] for edge in edges):
            self._reset_at = time.monotonic()
            return
        within = [0.0, *(now[edge] - before[edge] for edge in edges)]
        counts = (round(upper - lower) for lower, upper in pairwise(within))
        self._add(dict(zip(edges, counts, strict=True)))
