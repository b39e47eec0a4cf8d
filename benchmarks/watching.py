"""What it costs to watch ten latency targets, and how soon a burst gets more CPUs."""

import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.agent import corelot, cpu_seconds
from benchmarks.figures import Figure

SERVICES, SECONDS, BURSTS = 10, 15, 20
# The other processes here are not the benchmark's to move.
_SETTINGS = {"ramp_up": 0, "isolate_host": False}
_SPIN = "while :; do :; done"
_BATCH = {"name": "batch", "qos": "reclaimed", "command": ["sh", "-c", _SPIN]}
_AWAKE = [sys.executable, "-ISc", "import time\nwhile True: time.sleep(0.1)"]


class _Page(BaseHTTPRequestHandler):
    """Twenty series of a histogram, in which every request is fast."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        count, edges = int(time.monotonic() * 10), (*(0.001 * 2**n for n in range(11)), "+Inf")
        lines = (f't_bucket{{route="{n}",le="{e}"}} {count}\n' for n in range(20) for e in edges)
        page = "".join(lines)
        with suppress(ConnectionError):
            self.wfile.write(
                f"HTTP/1.1 200 OK\r\nContent-Length: {len(page)}\r\n\r\n{page}".encode()
            )


@contextmanager
def _applied(*workloads: dict[str, object]) -> Iterator[dict]:
    try:
        document = {"agent": _SETTINGS, "workloads": workloads}
        yield json.loads(corelot("apply", "-", "--json", document=document))
    finally:
        corelot("down")


def _cost(title: str, sources: list[dict[str, str]], most: float | None) -> Figure:
    targets = [{"latency": {"target": "256ms", **each}} for each in sources] or [{}] * SERVICES
    services = (
        {"name": f"s{n}", "cpu": "50m", "command": _AWAKE, **each} for n, each in enumerate(targets)
    )
    with _applied(*services, _BATCH) as status:
        time.sleep(3)
        before = cpu_seconds(pid := status["agent"]["pid"])
        time.sleep(SECONDS)
        used = 100 * (cpu_seconds(pid) - before) / SECONDS
    return Figure(f"{SERVICES} services beside batch, {title}", used, "% CPU", at_most=most)


def _burst(delay: float) -> float:
    web = {"name": "web", "cpu": "500m", "command": ["sh", "-c", f"kill -STOP $$; {_SPIN}"]}
    with _applied(web, _BATCH) as status:
        time.sleep(1.2 + delay)  # The first sample narrows the pool.
        before = os.sched_getaffinity(pid := status["placed"]["web.0"]["pid"])
        os.kill(pid, signal.SIGCONT)
        began = time.monotonic()
        while os.sched_getaffinity(pid) == before and time.monotonic() < began + 3:
            time.sleep(0.002)
        return 1000 * (time.monotonic() - began)


def measure() -> list[Figure]:
    with (
        tempfile.TemporaryDirectory(prefix="corelot-bench-") as home,
        ThreadingHTTPServer(("127.0.0.1", 0), _Page) as server,
    ):
        os.environ["CORELOT_HOME"] = home
        server.socket.listen(SERVICES * 2)
        server.handle_error = lambda *_: None  # A probe hangs up after the first bytes.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pages = [f"http://127.0.0.1:{server.server_port}/{n}" for n in range(SERVICES)]
        figures = [
            _cost("baseline with no targets", [], None),
            _cost("histograms", [{"metrics": each, "histogram": "t"} for each in pages], 2),
            _cost("HTTP probes", [{"probe": each} for each in pages], 2),
        ]
        server.shutdown()
        times = [_burst(random.Random(n).random()) for n in range(BURSTS)]
    name, spread = "a burst gets more CPUs after", (min(times), max(times))
    return [*figures, Figure(name, statistics.median(times), "ms", at_most=100, spread=spread)]
