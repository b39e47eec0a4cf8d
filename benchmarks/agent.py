"""What `run` takes, and what an idle agent and its shim cost, with real processes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Figure, median_seconds

CORELOT = str(Path(sys.executable).with_name("corelot"))
WORKLOADS, IDLE_SECONDS = 100, 30
BARE_SERVER = "from aiohttp import web; import time; print(flush=True); time.sleep(60)"


def corelot(*arguments: str, document: object = None) -> bytes:
    given = json.dumps(document).encode()
    return subprocess.run(
        [CORELOT, *arguments], input=given, capture_output=True, check=True
    ).stdout


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def baselines() -> list[Figure]:
    with subprocess.Popen([sys.executable, "-c", BARE_SERVER], stdout=subprocess.PIPE) as bare:
        bare.stdout.readline()
        megabytes = resident_megabytes(bare.pid)
        bare.kill()
    start = median_seconds(lambda: subprocess.run([sys.executable, "-c", ""]), 21)
    taskset = median_seconds(lambda: subprocess.run(["taskset", "-c", "0-8191", "true"]), 21)
    return [
        Figure("baseline: taskset true", taskset, "s"),
        Figure("baseline: an empty Python program", start, "s"),
        Figure("baseline: Python with aiohttp imported", megabytes, "MB"),
    ]


def loaded_agent(settings: dict[str, str]) -> list[Figure]:
    workloads = [
        {"name": f"w{n}", "cpu": "5m", "command": ["sleep", "600"]} for n in range(WORKLOADS)
    ]
    try:
        status = json.loads(
            corelot("apply", "-", "--json", document={"workloads": workloads, "agent": settings})
        )
        pid, method = status["agent"]["pid"], status["agent"]["enforcement"]
        first = status["placed"]["w0.0"]["pid"]
        shim = int(Path(f"/proc/{first}/stat").read_text().rpartition(")")[2].split()[1])
        run = median_seconds(lambda: corelot("run", "--", "true"), 21)
        with socket.socket(socket.AF_UNIX) as scrape:  # So that the memory includes the metrics.
            scrape.connect(f"{os.environ['CORELOT_HOME']}/agent.sock")
            scrape.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            scrape.recv(1)
        time.sleep(2)
        before = cpu_seconds(pid) + cpu_seconds(shim)
        time.sleep(IDLE_SECONDS)
        idle = 100 * (cpu_seconds(pid) + cpu_seconds(shim) - before) / IDLE_SECONDS
        megabytes = resident_megabytes(pid) + resident_megabytes(shim)
        agent = f"{method}, {WORKLOADS} workloads"
        return [
            Figure(f"{agent}: corelot run -- true", run, "s", at_most=0.2),
            Figure(f"{agent}: resident memory", megabytes, "MB", at_most=60),
            Figure(f"{agent}: idle", idle, "% CPU", at_most=1),
        ]
    finally:
        corelot("down")


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="corelot-bench-") as home:
        os.environ["CORELOT_HOME"] = home
        return baselines() + loaded_agent({}) + loaded_agent({"cgroup_root": "none"})
