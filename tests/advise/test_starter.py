"""What `corelot init` proposes."""

import json

from corelot.advise.starter import Running, propose
from corelot.formats.config.workloads import read_workload
from corelot.formats.text.json_tree import parse_json_value
from corelot.model.quantity import MIB


def unit(name, cpu=0.0, program="", **more):
    return Running("unit", f"{name}.service", name, frozenset([program]), cpu, 100 * MIB, **more)


def proposed(*running, cpus=8):
    found = {each.running.name: each.keys for each in propose(running, cpus)}
    return {
        name: keys and read_workload(parse_json_value(json.dumps(keys)))
        for name, keys in found.items()
    }


def test_servers_batch_work_and_the_rest():
    found = proposed(
        unit("postgresql@15-main", 1.5, "postgres"),
        unit("nginx"),
        unit("report", 2, batch_sign="a timer starts it"),
        unit("restic-daily"),
        unit("quiet"),
        unit("pinned", 3, obstacle="it sets CPUAffinity="),
    )
    assert {n: w and (w.request.qos, w.request.millicores) for n, w in found.items()} == {
        "postgresql@15-main": ("dedicated", 2000),
        "nginx": ("shared", 100),
        "report": ("reclaimed", 0),
        "restic-daily": ("reclaimed", 0),
        "quiet": {},
        "pinned": {},
    }


def test_the_requests_fit_a_full_machine_and_the_names_differ():
    found = proposed(
        unit("redis@a", 1.5), unit("redis.a", 1.5), unit("redis:a", 1), cpus=4
    ).values()
    assert sum(each.request.millicores for each in found) <= 3000
    assert len({each.name for each in found}) == 3
