"""What `make run` shows: a batch job hurts a service, and corelot names it and throttles it.

It keeps to a home and a folder of its own, and leaves nothing behind.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
SERVICE = [sys.executable, str(HERE / "service.py"), "commits"]
REPORTS = [sys.executable, str(HERE / "batch.py")]
BACKUP = [*REPORTS, "backup"]
SECONDS = float(os.environ.get("DEMO_SECONDS", "4"))  # Of each measurement.
WARM_UP, MOST_STEPS = 0.5, 10


class Measured(NamedTuple):
    median: float
    p99: float
    written: float
    """In MiB/s."""
    computed: float
    """In CPUs."""


def corelot(*arguments: str, document: object = None) -> str:
    """Run the command as a user would, with `document` on standard input."""
    command = [sys.executable, "-m", "corelot", *arguments]
    done = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"corelot {arguments[0]} failed\n{done.stdout}{done.stderr}")
    return done.stdout


def ask(*arguments: str, document: object = None) -> Any:
    return json.loads(corelot(*arguments, "--json", document=document))


def measure(title: str, *logs: Path) -> Measured:
    """The logs are those of the service, the backup and the reports."""
    began = time.monotonic()
    time.sleep(SECONDS)
    latencies, written, computed = (
        [
            each
            for when, values in map(
                json.loads, log.read_text().split("\n")[:-1] if log.exists() else ()
            )
            if began < when <= began + SECONDS
            for each in values
        ]
        for log in logs
    )
    # A service that answers nothing takes at least as long as it was watched.
    p99 = statistics.quantiles(latencies, n=100)[-1] if latencies[1:] else SECONDS
    found = Measured(
        statistics.median(latencies or [SECONDS]),
        p99,
        sum(written) / SECONDS,
        sum(computed) / SECONDS,
    )
    batch = f"{found.written:8.0f} MiB/s{found.computed:7.2f} CPUs" * bool(written or computed)
    print(f"  {title:<34}{p99 * 1000:7.2f} ms{batch}", flush=True)
    return found


def unmanaged(title: str, folder: Path, *batch: list[str]) -> Measured:
    logs = [folder / name for name in ("db.log", "backup.log", "reports.log")]
    with ExitStack() as stack:
        for command, log in zip([SERVICE, *batch], logs, strict=False):
            output = stack.enter_context(log.open("w"))
            process = stack.enter_context(subprocess.Popen(command, stdout=output, cwd=folder))
            stack.callback(process.kill)
        time.sleep(WARM_UP)
        return measure(title, *logs)


def managed(folder: Path, target: float) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    page = {"metrics": f"http://127.0.0.1:{port}/metrics", "histogram": "commit_seconds"}
    db = {"name": "db", "command": [*SERVICE, str(port), str(target / 4)]}
    workloads = [
        {**db, "latency": {"target": f"{target:f}s", **page}},
        {"name": "backup", "qos": "reclaimed", "command": BACKUP},
        {"name": "reports", "qos": "reclaimed", "command": REPORTS},
    ]
    logs = [folder / f"home/logs/{each['name']}.0.log" for each in workloads]
    try:
        document = {"workloads": [{**each, "cwd": str(folder)} for each in workloads]}
        can_throttle = ask("apply", "-", document=document)["agent"]["enforcement"] != "affinity"
        began, has_recovered = time.monotonic(), False
        for _ in range(MOST_STEPS if can_throttle else 2):
            measure(f"under corelot, from {time.monotonic() - began:.0f} s", *logs)
            placed = ask("status")["placed"]
            has_recovered = "throttles" in placed["backup.0"] and placed["db.0"]["latency"]["met"]
            if has_recovered:
                break
        print(f"\n$ corelot why db\n{corelot('why', 'db')}")
        if not can_throttle:
            print("Without cgroups corelot can name the job, but not throttle it. Try it as root.")
        elif not has_recovered:
            print("The demo ended before a throttle had brought the service within its target.")
    finally:
        corelot("down")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the clean-up runs.
    # Not in /tmp, which may be in memory.
    with tempfile.TemporaryDirectory(prefix="corelot-demo-", dir="/var/tmp") as name:
        folder, os.environ["CORELOT_HOME"] = Path(name), f"{name}/home"
        print("A service commits 200 times a second. One batch job writes to the same disk, and")
        print("another computes. Under corelot, the service has a latency target.\n")
        print(f"  {'':<34}{'db, p99':>10}{'backup':>14}{'reports':>12}")
        alone = unmanaged("alone", folder)
        lowest = [["nice", "-n", "19", "ionice", "-c", "3", *each] for each in (BACKUP, REPORTS)]
        unmanaged("batch at the lowest weights", folder, *lowest)
        # The p99 counts only so far, since one hiccup can set it.
        target = max(4 * alone.median, min(2 * alone.p99, 12 * alone.median), 1e-4)
        managed(folder, round(target, 5))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
