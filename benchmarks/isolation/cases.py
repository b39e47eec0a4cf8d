"""Each service with each neighbour, the arms to compare, and the targets."""

from typing import NamedTuple

from benchmarks.isolation.arms import Commands
from benchmarks.isolation.services import Nginx, Postgres, Redis, Service

_FIO = ["fio", "--name=job", "--filename=file", "--bs=1M", "--thread", "--time_based"]
_FIO += ["--runtime=120", "--eta=never", "--output=/dev/null"]
_DIRECT = [*_FIO, "--size=2G", "--rw=write", "--direct=1", "--ioengine=libaio", "--iodepth=16"]
# More than the kernel leaves dirty on a machine with up to 40 GiB.
_BUFFERED = [*_FIO, "--size=4G", "--rw=write"]
_READER = [*_FIO, "--size=2G", "--rw=read"]


def _stress(*options: str) -> list[str]:
    return ["stress-ng", "--quiet", "--timeout", "120", *options]


class Unmanaged(NamedTuple):
    """The neighbour is in a top-level cgroup."""

    millicores: int | None = None
    """The request from which its weight follows. None makes the cgroup and its threads idle."""
    disk_cap: int = 0
    wait: float = 0.5
    seconds: float = 2.5


class Managed(NamedTuple):
    """The neighbour is under corelot."""

    wait: float
    seconds: float
    most_times_alone: float | None
    least_idle_used: float | None = None
    target: float = 0
    """The service's `latency`, in times its p99 alone."""
    guilty: list[str] | None = None
    requests: str = ""
    """Its `cpu`, if it is a shared service. Otherwise it is reclaimed."""


class Case(NamedTuple):
    service: type[Service]
    neighbour: Commands
    arms: dict[str, Unmanaged | Managed | None]
    """None is an arm without the neighbour."""


WITH_TARGET, BY_DEFAULT = "corelot with a target", "corelot"
_BASELINES = {"lowest weight": Unmanaged(0), "idle group": Unmanaged()}
_HOGS = {"hog": _stress("--cpu", "2")}


def _beside_hogs(service: type[Service], wait: float) -> Case:
    return Case(
        service, _HOGS, {"alone": None, **_BASELINES, BY_DEFAULT: Managed(wait, 3, 1.1, 95)}
    )


def _with_target(service: type[Service], command: list[str], wait: float) -> Case:
    arms = {"idle group": Unmanaged(), WITH_TARGET: Managed(wait, 5, 2, target=2)}
    return Case(service, {"hog": command}, arms)


_WRITER_ARMS = {
    WITH_TARGET: Managed(28, 8, 2, target=2, guilty=["writer"]),
    BY_DEFAULT: Managed(20, 6, 3, guilty=["writer"]),
}
CASES = {
    "redis-cpu": _beside_hogs(Redis, 2),
    "nginx-cpu": _beside_hogs(Nginx, 20),  # A trial that clears the hogs can last until then.
    "postgres-cpu": _beside_hogs(Postgres, 17),
    "postgres-direct": Case(
        Postgres,
        {"writer": _DIRECT},
        {
            **{name: arm._replace(seconds=1) for name, arm in _BASELINES.items()},
            **{f"{cap} MiB/s cap": Unmanaged(disk_cap=cap, seconds=3) for cap in (20, 40, 80, 160)},
            **_WRITER_ARMS,
        },
    ),
    "postgres-buffered": Case(
        Postgres,
        {"writer": _BUFFERED},
        {
            "20 MiB/s cap": Unmanaged(disk_cap=20, wait=5, seconds=3),
            **{name: arm._replace(wait=37) for name, arm in _WRITER_ARMS.items()},
        },
    ),
    "postgres-direct-and-cpu": Case(
        Postgres,
        {"writer": _DIRECT, **_HOGS},
        {WITH_TARGET: Managed(37, 8, 2, 90, target=2, guilty=["writer"])},
    ),
    "redis-runaway": Case(
        Redis,
        {"runaway": _stress("--cpu", "32")},
        {
            "weights by request": Unmanaged(500),
            BY_DEFAULT: Managed(5, 3, 1.2, 90, requests="500m"),
        },
    ),
    "redis-cache": _with_target(Redis, _stress("--cache", "2", "--cache-no-affinity"), 10),
    "redis-memory": _with_target(Redis, _stress("--stream", "2"), 10),
    "postgres-page-cache": _with_target(Postgres, _READER, 28),
    # No request is as fast as this target, whatever runs beside it. The trial's cost is counted.
    "redis-slow": Case(
        Redis, _HOGS, {WITH_TARGET: Managed(0, 22, None, 95, target=0.1, guilty=[])}
    ),
}
