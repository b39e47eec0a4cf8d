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
_MARGIN = 1.25  # Dedicated work cannot borrow.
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
    room, dedicable = int(cpus * _MOST_REQUESTED * MILLI), cpus // 2 * MILLI
    for each in sorted(found, key=lambda each: (-each.cpu, -each.memory, each.name)):
        if why := each.obstacle or _why_negligible(each):
            proposals.append(Proposal(each, {}, why))
            continue
        qos, wanted, why = _classified(each, min(room, dedicable))
        millicores = min(wanted, room // _MILLICORE_STEP * _MILLICORE_STEP)
        room, dedicable = room - millicores, dedicable - millicores * (qos is Qos.DEDICATED)
        why += f" It uses {each.cpu:.2f} CPUs and {each.memory // MIB}Mi of memory."
        why += " It requests less, since the machine is full." * (millicores < wanted)
        names.add(name := _unused(each.name, names))
        proposals.append(Proposal(each, _keys(each, name, qos, millicores), why))
    return proposals


def _server_in(each: Running) -> str:
    return next(filter(_SERVERS.match, (each.name, *sorted(each.programs))), "")


def _batch_sign(each: Running) -> str:
    return each.batch_sign or "its name suggests it" * bool(_BATCH.search(each.name))


def _why_negligible(each: Running) -> str:
    is_known = each.key == "container" or _server_in(each) or _batch_sign(each)
    is_small = each.cpu < _BUSY_CPUS and each.memory < _LARGE_BYTES
    return "it is small and idle" if is_small and not is_known else ""


def _classified(each: Running, dedicable: int) -> tuple[Qos, int, str]:
    """Return its class, the millicores that it should request, and why."""
    server, sign = _server_in(each), _batch_sign(each)
    if sign and not server:  # It requests nothing, so that it always has a place.
        return Qos.RECLAIMED, 0, f"Background work, since {sign}."
    whole = math.ceil(each.cpu * _MARGIN) * MILLI
    if server and each.cpu >= 1 and whole <= dedicable:
        return Qos.DEDICATED, whole, f"A busy server ({server}), so it gets CPUs of its own."
    millicores = max(math.ceil(each.cpu * MILLI / _MILLICORE_STEP), 1) * _MILLICORE_STEP
    why = f"A server ({server})." if server else "If nobody waits for it, make it `qos: reclaimed`."
    return Qos.SHARED, millicores, why


def _keys(each: Running, name: str, qos: Qos, millicores: int) -> dict[str, object]:
    target = int(each.target) if each.key == "pid" else each.target
    keys: dict[str, object] = {"name": name, each.key: target, "qos": qos.value}
    if millicores:
        keys["cpu"] = millicores // MILLI if millicores % MILLI == 0 else f"{millicores}m"
    if qos is not Qos.RECLAIMED and each.memory >= _MEMORY_STEP:
        keys["memory"] = f"{math.ceil(each.memory / _MEMORY_STEP) * _MEMORY_STEP // MIB}Mi"
    return keys


def _unused(wanted: str, names: set[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", wanted).strip("-_")[:50] or "workload"
    numbered = (f"{stem}-{number}" for number in range(2, len(names) + 3))
    return next(name for name in (stem, *numbered) if name not in names)
