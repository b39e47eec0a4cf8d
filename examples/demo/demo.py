"""What `make run` shows: a service alone, beside unmanaged batch work, and under corelot.

It keeps to two cores, uses a home of its own, and leaves nothing behind.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
SERVICE, BATCH = ([sys.executable, str(HERE / name)] for name in ("service.py", "batch.py"))
SECONDS = float(os.environ.get("DEMO_SECONDS", "4"))
WARM_UP = 1.0
BATCH_PER_CPU = 3


class Measured(NamedTuple):
    latencies: list[float]
    batch_cpus: float

    def percentile(self, percent: float) -> float:
        """In milliseconds."""
        return sorted(self.latencies)[int((len(self.latencies) - 1) * percent / 100)] / 1000


def corelot(*arguments: str, document: object = None, show: bool = False) -> str:
    """Run the command as a user would, with `document` on standard input."""
    done = subprocess.run(
        [sys.executable, "-m", "corelot", *arguments],
        input=json.dumps(document),
        stdout=None if show else subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        sys.exit(f"corelot {arguments[0]} failed\n{done.stdout or ''}")
    return done.stdout


def ask(*arguments: str, document: object = None) -> Any:
    return json.loads(corelot(*arguments, "--json", document=document))


def members(cpulist: str) -> set[int]:
    ranges = (part.split("-") for part in cpulist.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def design(cores: list[set[int]], usable: set[int]) -> tuple[set[int], dict[str, Any]]:
    """Return the CPUs of the demo, and the file that it applies."""
    chosen = [core & usable for core in cores if core & usable][:2]
    cpus = set().union(*chosen)
    # Batch work stays off a dedicated core unless it is lent, and here there may be no other.
    service = {"name": "service", "qos": "dedicated", "cpu": 1, "lend": len(chosen) == 1}
    batch = {"name": "batch", "type": "task", "qos": "reclaimed"}
    workloads = [
        {**service, "command": SERVICE},
        {**batch, "replicas": BATCH_PER_CPU * len(cpus), "command": BATCH},
    ]
    settings = {"reserved_cpus": sorted(usable - cpus), "isolate_host": False}
    return cpus, {"agent": settings, "workloads": workloads}


def watch() -> tuple[float, float]:
    time.sleep(WARM_UP)
    began = time.monotonic()
    time.sleep(SECONDS)
    return began, time.monotonic()


def measure(window: tuple[float, float], service: str, batch: Iterable[str]) -> Measured:
    def within(log: str) -> list[float]:
        reports = (json.loads(line) for line in log.split("\n")[:-1])
        return [
            each for when, values in reports if window[0] < when <= window[1] for each in values
        ]

    return Measured(
        within(service), sum(sum(within(log)) for log in batch) / (window[1] - window[0])
    )


def unmanaged(cpus: set[int], batch_jobs: int) -> Measured:
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(1 + batch_jobs)]
        with ExitStack() as running:
            for command, log in zip([SERVICE, *[BATCH] * batch_jobs], logs, strict=True):
                process = running.enter_context(subprocess.Popen(command, stdout=log))
                running.callback(process.kill)
                os.sched_setaffinity(process.pid, cpus)
            window = watch()
        for log in logs:
            log.seek(0)
        return measure(window, logs[0].read(), [log.read() for log in logs[1:]])


def managed(document: dict[str, Any]) -> Measured:
    try:
        placed = ask("apply", "-", document=document)["placed"]
        window = watch()
        print(flush=True)
        corelot("status", show=True)
        print("\nThe kernel's own word, from /proc:")
        for name in ("service.0", "batch.0"):
            pid = placed[name]["pid"]
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            allowed = next(
                line.split()[1] for line in lines if line.startswith("Cpus_allowed_list")
            )
            idle = ", at idle priority" * (os.sched_getscheduler(pid) == os.SCHED_IDLE)
            print(f"  {name:<10} process {pid} may run on CPUs {allowed}{idle}")
    finally:
        corelot("down")
    service, batch = (ask("logs", name)["logs"].values() for name in ("service", "batch"))
    return measure(window, *service, batch)


def report(results: dict[str, Measured]) -> None:
    print(f"\n{'service latency':<32}{'p50':>9}{'p99':>10}{'p99.9':>10}   batch got")
    for name, result in results.items():
        if not result.latencies:
            sys.exit(f"the service answered nothing {name}; is this machine overloaded?")
        figures = "".join(f"{result.percentile(percent):7.2f} ms" for percent in (50, 99, 99.9))
        batch = f"   {result.batch_cpus:.2f} CPUs" if result.batch_cpus else ""
        print(f"  {name:<29}{figures}{batch}")
    print("\nOther programs on this machine are not moved, so what they do shows in all three.")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the clean-up runs.
    with tempfile.TemporaryDirectory(prefix="corelot-demo-") as home:
        os.environ["CORELOT_HOME"] = home
        [machine] = ask("plan", "-", document={"agent": {"reserved_cpus": ""}})["nodes"].values()
        cores = [members(core) for core in ask("topology")["cores"]]
        cpus, document = design(cores, members(machine["pools"]["share"]))
        service, batch = document["workloads"]
        jobs = f"{batch['replicas']} batch jobs"
        print(f"A service that needs a third of a CPU, and {jobs}, on CPUs {sorted(cpus)}.")
        if service["lend"]:
            print("They are one core, so the service sets `lend: true` to let batch work run.")
        results = {}
        for name, run in (
            ("alone", lambda: unmanaged(cpus, 0)),
            ("beside batch, unmanaged", lambda: unmanaged(cpus, batch["replicas"])),
            ("beside batch, under corelot", lambda: managed(document)),
        ):
            print(f"Measuring for {SECONDS:g} s: {name}", flush=True)
            results[name] = run()
        report(results)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
