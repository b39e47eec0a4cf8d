"""Propose workloads for what runs on a machine, each with the reason."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from corelot.model.quantity import MIB, MILLI
from corelot.model.workload import Qos

_SERVERS = re.compile(
    r"postgres|postmaster|mysqld|mariadbd|mongod|redis|valkey|memcached|nginx|haproxy|envoy|caddy"
    r"|traefik|varnishd|apache2|httpd|php-fpm|gunicorn|uwsgi|puma|etcd$|kafka|rabbitmq|nats-server"
    r"|cassandra|scylla|clickhouse|elasticsearch|opensearch|pgbouncer|named$|unbound|qemu-"
)
_BATCH = re.compile(
    r"backup|restic|borg|duplicity|rclone|updatedb|plocate|man-db|apt-daily|dnf-|gitlab-runner"
    r"|actions.runner|buildkite|ffmpeg|clamscan|boinc"
)
_BUSY_CPUS, _LARGE_BYTES = 0.05, 256 * MIB
_MEMORY_STEP, _MILLICORE_STEP = 64 * MIB, 100
_MOST_REQUESTED = 0.75  # Of the CPUs. The rest is for the host, and for what is not listed.


class Running(NamedTuple):
    """A unit, container or process, and what it used while it was watched."""

    key: str
    """`unit`, `container` or `pid`."""
    target: str
    name: str
    programs: frozenset[str]
    cpu: float
    memory: int
    batch_sign: str = ""
    """What marks it as background work, as in "a timer starts it"."""
    obstacle: str = ""
    """Why corelot could not manage it."""


class Proposal(NamedTuple):
    """The keys of one workload. There are none for what is left alone."""

    running: Running
    keys: dict[str, object]
    reason: str


def propose(found: Iterable[Running], cpus: int) -> list[Proposal]:
    """Only servers that are known get CPUs of their own, and half of the machine at most."""
    proposals, names = [], set[str]()
    room, dedicable = int(cpus * _MOST_REQUESTED * MILLI), cpus // 2
    for each in sorted(found, key=lambda each: (-each.cpu, -each.memory, each.name)):
        keys, reason = _classified(each, room, dedicable)
        if keys:
            millicores = keys.pop("cpu", 0)
            assert isinstance(millicores, int)
            room -= millicores
            dedicable -= millicores // MILLI * (keys["qos"] is Qos.DEDICATED)
            names.add(name := _unused(each.name, names))
            target = int(each.target) if each.key == "pid" else each.target
            keys = {"name": name, each.key: target, **keys, **_requests(each, keys, millicores)}
        proposals.append(Proposal(each, keys, reason))
    return proposals


def _classified(each: Running, room: int, dedicable: int) -> tuple[dict[str, object], str]:
    use = f"It uses {each.cpu:.2f} CPUs and {each.memory // MIB}Mi of memory."
    words = [each.name, *sorted(each.programs)]
    server = next((word for word in words if _SERVERS.match(word)), "")
    if each.obstacle:
        return {}, each.obstacle
    if sign := each.batch_sign or ("its name suggests it" if _BATCH.search(each.name) else ""):
        if not server:
            return {"qos": Qos.RECLAIMED}, f"Background work, since {sign}. {use}"
    elif (
        not server
        and each.key != "container"
        and each.cpu < _BUSY_CPUS
        and each.memory < _LARGE_BYTES
    ):
        return {}, "it is small and idle"
    whole = math.ceil(each.cpu * 1.25)
    if server and each.cpu >= 1 and whole <= dedicable and whole * MILLI <= room:
        keys: dict[str, object] = {"qos": Qos.DEDICATED, "cpu": whole * MILLI}
        return keys, f"A busy server ({server}), so it gets CPUs of its own. {use}"
    millicores = max(math.ceil(each.cpu * MILLI / _MILLICORE_STEP), 1) * _MILLICORE_STEP
    if millicores > room:
        use += " It requests less, since the machine is full."
    why = f"A server ({server})." if server else "If nobody waits for it, make it `qos: reclaimed`."
    return {
        "qos": Qos.SHARED,
        "cpu": min(millicores, room // _MILLICORE_STEP * _MILLICORE_STEP),
    }, f"{why} {use}"


def _requests(each: Running, keys: dict[str, object], millicores: int) -> dict[str, object]:
    """Reclaimed work requests nothing, so that it always has a place."""
    found: dict[str, object] = {}
    if millicores:
        found["cpu"] = millicores // MILLI if millicores % MILLI == 0 else f"{millicores}m"
    if keys["qos"] is not Qos.RECLAIMED and each.memory >= _MEMORY_STEP:
        found["memory"] = f"{math.ceil(each.memory / _MEMORY_STEP) * _MEMORY_STEP // MIB}Mi"
    return found


def _unused(wanted: str, names: set[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", wanted).strip("-_")[:50] or "workload"
    numbered = (f"{stem}-{number}" for number in range(2, len(names) + 3))
    return next(name for name in (stem, *numbered) if name not in names)
