"""PostgreSQL under rate-limited pgbench, and a Prometheus page with pgbench's latencies."""

import os
import pty
import shutil
import socket
import subprocess
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

RATE, CLIENTS, HISTOGRAM = 300, 4, "commit_seconds"
_AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
_SCRIPT = "UPDATE counters SET n = n + 1 WHERE id = :client_id;\n"
_TABLE = f"CREATE TABLE counters AS SELECT generate_series(0, {CLIENTS}) AS id, 0 AS n"


def programs() -> Path | None:
    """Debian keeps the server's programs off the PATH."""
    debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*debians, *os.get_exec_path()]))
    return Path(initdb).parent if initdb else None


class Database:
    """One that listens on loopback only."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._data = folder, folder / "data"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = str(probe.getsockname()[1])
        self._data.mkdir()
        os.chown(self._data, 65534, 65534)
        postgres = [*_AS_NOBODY, f"{programs()}/postgres", "-D", str(self._data)]
        initdb = [*_AS_NOBODY, f"{programs()}/initdb", "-U", "bench", str(self._data)]
        subprocess.run(initdb, check=True, capture_output=True, cwd="/")
        single = [*postgres[:-2], "--single", *postgres[-2:], "postgres"]
        subprocess.run(single, input=_TABLE.encode(), check=True, capture_output=True, cwd="/")
        (folder / "commit.sql").write_text(_SCRIPT)
        self.command = [*postgres, "-h", "127.0.0.1", "-p", self._port, "-k", ""]
        self.command += ["-c", "log_min_messages=fatal", "-c", "log_checkpoints=off"]

    @contextmanager
    def under_load(self) -> Iterator[list[float]]:
        """Yield a list that grows by each transaction's latency, counted from when it was due."""
        address = ["-h", "127.0.0.1", "-p", self._port, "-U", "bench"]
        subprocess.run(_until_ready(address), check=True, timeout=30)
        latencies: list[float] = []
        # pgbench buffers its log unless that is a terminal.
        ours, theirs = pty.openpty()
        bench = ["chrt", "--fifo", "1", f"{programs()}/pgbench", *address, "-n", "-f", "commit.sql"]
        bench += ["-c", str(CLIENTS), "-R", str(RATE), "-T", "3600", "--log", "postgres"]
        # A transaction that is this late is skipped and counts as that slow, or the queue would
        # take minutes to drain.
        bench += ["--latency-limit", "100"]
        link = ["sh", "-c", 'ln -sf "$0" pgbench_log.$$ && exec "$@"', os.ttyname(theirs)]

        def collect() -> None:
            with suppress(OSError), open(ours) as log:
                for line in log:
                    taken = line.split()[2]
                    latencies.append(int(taken) / 1e6 if taken.isdigit() else 0.1)

        with ExitStack() as stack:
            (reader := threading.Thread(target=collect)).start()
            stack.callback(reader.join)
            stack.callback(os.close, theirs)
            process = subprocess.Popen([*link, *bench], cwd=self._folder, stdout=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            time.sleep(1)
            yield latencies


def _until_ready(address: list[str]) -> list[str]:
    return [
        "sh",
        "-c",
        'until "$@"; do sleep 0.1; done',
        "sh",
        f"{programs()}/pg_isready",
        "-q",
        *address,
    ]


@contextmanager
def prometheus_page(latencies: list[float], target: float) -> Iterator[str]:
    """Yield the address of a histogram whose buckets double, with an edge at the target."""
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
                f'{HISTOGRAM}_bucket{{le="{edge}"}} {sum(counts[: n + 1])}\n'
                for n, edge in enumerate([*edges, "+Inf"])
            )
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(lines).encode())

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/metrics"
        finally:
            server.shutdown()
