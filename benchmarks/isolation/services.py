"""The services, each with its load. All listen on loopback only."""

import os
import pty
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from benchmarks.isolation import client

FIRST, SECOND, *OTHERS = sorted(os.sched_getaffinity(0))
Workload = dict[str, object]
T = TypeVar("T")

# Real clients are on other machines, where no neighbour of the service delays them.
_AS_IF_REMOTE = ["taskset", "-c", str(SECOND), "chrt", "--fifo", "1"]
_AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


class Service(ABC):
    workloads: list[Workload]
    """The first is the one that gets a latency target."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._port = folder, _free_port()

    @contextmanager
    def under_load(self) -> Iterator[list[float]]:
        """Yield a list that grows by each request's latency, counted from when it was due."""
        latencies: list[float] = []
        ours, theirs = pty.openpty()  # pgbench buffers its log unless that is a terminal.

        def collect() -> None:
            with suppress(OSError), open(ours) as lines:
                for line in lines:
                    latencies.append(self._microseconds(line) / 1e6)

        with ExitStack() as stack:
            (reader := threading.Thread(target=collect)).start()
            stack.callback(reader.join)
            stack.callback(os.close, theirs)
            command = [*_AS_IF_REMOTE, *self._client(os.ttyname(theirs))]
            process = subprocess.Popen(command, cwd=self._folder, stdout=theirs)
            stack.callback(process.wait)
            stack.callback(process.kill)
            time.sleep(1)
            yield latencies

    @abstractmethod
    def _client(self, terminal: str) -> list[str]:
        """Wait until the service answers, and return the command that loads it."""

    def _microseconds(self, line: str) -> int:
        return int(line)

    def _connect(self) -> socket.socket:
        return _patiently(lambda: socket.create_connection(("127.0.0.1", self._port)))

    def _own_client(self, protocol: str, rate: float) -> list[str]:
        return [sys.executable, client.__file__, protocol, str(self._port), str(rate)]


class Postgres(Service):
    """It commits 300 times a second under pgbench."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        (data := folder / "data").mkdir()
        os.chown(data, 65534, 65534)
        postgres = [*_AS_NOBODY, f"{postgres_programs()}/postgres"]
        initdb = [*_AS_NOBODY, f"{postgres_programs()}/initdb", "-U", "bench", str(data)]
        subprocess.run(initdb, check=True, capture_output=True, cwd="/")
        table = b"CREATE TABLE counters AS SELECT generate_series(0, 4) AS id, 0 AS n"
        single = [*postgres, "--single", "-D", str(data), "postgres"]
        subprocess.run(single, input=table, check=True, capture_output=True, cwd="/")
        (folder / "commit.sql").write_text("UPDATE counters SET n = n + 1 WHERE id = :client_id;\n")
        command = [*postgres, "-D", str(data), "-h", "127.0.0.1", "-p", str(self._port), "-k", ""]
        self.workloads = [{"name": "db", "cpu": 1, "command": command, "stop_signal": "INT"}]

    def _client(self, terminal: str) -> list[str]:
        address = ["-h", "127.0.0.1", "-p", str(self._port), "-U", "bench"]
        _patiently(lambda: subprocess.check_output([f"{postgres_programs()}/pg_isready", *address]))
        link = ["sh", "-c", 'ln -sf "$0" pgbench_log.$$ && exec "$@" >/dev/null', terminal]
        bench = [f"{postgres_programs()}/pgbench", *address, "-n", "-f", "commit.sql", "-c", "4"]
        bench += ["-R", "300", "-T", "3600", "--latency-limit", "100", "--log", "postgres"]
        return [*link, *bench]

    def _microseconds(self, line: str) -> int:
        taken = line.split()[2]
        return int(taken) if taken.isdigit() else 100_000  # It was skipped for being that late.


class Redis(Service):
    """It runs a script that reads 60 keys, 1,500 times a second."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        command += ["--enable-debug-command", "local", "--dir", str(folder)]
        self.workloads = [{"name": "cache", "cpu": 1, "command": command}]

    def _client(self, terminal: str) -> list[str]:
        with self._connect() as connection:
            connection.sendall(client.redis_command("DEBUG", "POPULATE", client.KEYS))
            connection.recv(100)
        return self._own_client("redis", 1500)


class Nginx(Service):
    """It passes requests to a second nginx, which is 60% busy compressing a page."""

    _LOAD, _CALIBRATION_REQUESTS = 0.6, 500

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        words = random.Random(0).choices([f"word{n}" for n in range(300)], k=2000)
        (folder / "page").write_text(" ".join(words))
        back = self._back = _free_port()
        compress = "gzip on; gzip_types *; gzip_comp_level 9; gzip_proxied any; root .;"
        upstream = f"upstream back {{ server 127.0.0.1:{back}; keepalive 8; }}"
        proxy = "location / { proxy_pass http://back; proxy_http_version 1.1; "
        proxy += 'proxy_set_header Connection ""; }'
        self.workloads = [
            self._server("back", "750m", back, "", compress),
            self._server("front", "250m", self._port, upstream, proxy),
        ]

    def _server(self, name: str, cpu: str, port: int, http: str, server: str) -> Workload:
        temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        http += "".join(f"{each}_temp_path {name}-temp;" for each in temporary)
        (self._folder / f"{name}.conf").write_text(
            f"daemon off; master_process off; pid {name}.pid; error_log stderr; events {{}}"
            f"http {{ access_log off; keepalive_requests 1000000; keepalive_timeout 1h; {http}"
            f"client_header_timeout 1h; server {{ listen 127.0.0.1:{port}; {server} }} }}"
        )
        command = ["nginx", "-e", "stderr", "-p", str(self._folder), "-c", f"{name}.conf"]
        return {"name": name, "cpu": cpu, "command": command}

    def _client(self, terminal: str) -> list[str]:
        [request], ending = client.requests_for("http")
        with self._connect() as connection:
            _patiently(lambda: socket.create_connection(("127.0.0.1", self._back))).close()
            pid = _patiently(lambda: int((self._folder / "back.pid").read_text()))
            schedstat = Path(f"/proc/{pid}/schedstat")
            before = int(schedstat.read_text().split()[0])
            for _ in range(self._CALIBRATION_REQUESTS):
                connection.sendall(request)
                while not connection.recv(1 << 16).endswith(ending):
                    pass
        seconds = (int(schedstat.read_text().split()[0]) - before) / 1e9
        return self._own_client("http", self._LOAD * self._CALIBRATION_REQUESTS / seconds)


def postgres_programs() -> Path | None:
    """Debian keeps the server's programs off the PATH."""
    debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*debians, *os.get_exec_path()]))
    return Path(initdb).parent if initdb else None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _patiently(action: Callable[[], T]) -> T:
    for _ in range(300):
        with suppress(
            ConnectionError, FileNotFoundError, ValueError, subprocess.CalledProcessError
        ):
            return action()
        time.sleep(0.05)
    return action()
