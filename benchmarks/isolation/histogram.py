"""A Prometheus page with the latencies that a service's client has seen."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

_NAME = "request_seconds"


@contextmanager
def latency_key(latencies: list[float], target: float) -> Iterator[dict[str, str]]:
    """Yield a workload's `latency`. The buckets double, with an edge at the target."""
    target = round(target, 6)
    edges, counts = [target * 2.0**n for n in range(-2, 7)], [0] * 10
    counted = len(latencies)

    class Page(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            nonlocal counted
            new = latencies[counted:]
            counted += len(new)
            for seconds in new:
                counts[bisect_right(edges, seconds)] += 1
            lines = (
                f'{_NAME}_bucket{{le="{edge}"}} {sum(counts[: n + 1])}\n'
                for n, edge in enumerate([*edges, "+Inf"])
            )
            with suppress(ConnectionError):
                self.wfile.write("".join(("HTTP/1.0 200 OK\r\n\r\n", *lines)).encode())

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,)).start()
        try:
            page = f"http://127.0.0.1:{server.server_port}/metrics"
            yield {"target": f"{target:f}s", "metrics": page, "histogram": _NAME}
        finally:
            server.shutdown()
