"""A service that commits 200 times a second: it writes 4 KiB, and waits until that is on the disk.

Ten times a second it prints the time and the latencies, in seconds. With a port, it also serves
them as a Prometheus histogram, whose buckets double in size from the given edge.
"""

import itertools
import json
import os
import sys
import threading
import time
from bisect import bisect_left
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

PERIOD, REPORT_EVERY = 0.005, 20


def serve(port: int, edges: list[float], counts: list[int]) -> None:
    class Page(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            buckets = zip([*edges, "+Inf"], itertools.accumulate(list(counts)), strict=True)
            page = "".join(f'commit_seconds_bucket{{le="{le}"}} {n}\n' for le, n in buckets)
            with suppress(ConnectionError):
                self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{page}".encode())

    server = HTTPServer(("127.0.0.1", port), Page)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def main(path: str, port: str = "", first_edge: str = "1") -> None:
    edges, counts = [float(first_edge) * 2**n for n in range(10)], [0] * 11
    if port:
        serve(int(port), edges, counts)
    file, latencies = os.open(path, os.O_CREAT | os.O_WRONLY), []
    while True:
        began = time.monotonic()
        os.pwrite(file, bytes(4096), 0)
        os.fdatasync(file)
        latencies.append(taken := time.monotonic() - began)
        counts[bisect_left(edges, taken)] += 1
        if len(latencies) == REPORT_EVERY:
            print(json.dumps([time.monotonic(), latencies]), flush=True)
            latencies = []
        time.sleep(max(PERIOD - taken, 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
