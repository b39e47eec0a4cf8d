"""docs/surface.txt against the product. A line goes only with a step in CHANGELOG.md."""

import json

import pytest

from tests.support.needs import REPOSITORY
from tests.support.surface import FIXED, json_keys, listed

EXAMPLES = REPOSITORY / "examples"
SERVER = "sockets=2 cores=4 threads=2 llcs=2 mhz=1200-3600"
RARE = {
    "nodes": [
        {"name": "a", "machine": SERVER, "power": {"share": "eco", "uncore": {"max": "2GHz"}}},
        {"name": "night", "machine": "cores=1", "power": {"schedule": [{"at": "20:00"}]}},
        {"name": "w", "machine": "cores=4 groups=2", "os": "windows"},
    ],
    "power_profiles": [{"name": "eco", "governor": "powersave", "max_idle_latency": "2us"}],
    "workloads": [
        {"name": "feed", "qos": "dedicated", "cpu": 2, "power": "performance", "near": "eth0"},
        {"name": "cache", "memory_policy": "preferred", "os": "linux"},
        {"name": "sql", "os": "windows"},
        {"name": "large", "cpu": 100},
    ],
}
SAMPLES = {
    "topology": [[SERVER], [REPOSITORY / "tests/formats/topology/capabilities.xml"]],
    "power": [[RARE], [EXAMPLES / "power-nodes.yaml", EXAMPLES / "power-two-nodes.yaml"]],
    "plan": [
        [RARE, "--explain", "large"],
        [EXAMPLES / "vms.yaml", "--explain", "db"],
        [EXAMPLES / "vms.yaml", "--drain", "old", "--explain", "db", "--libvirt", "db"],
    ],
}


def compare(kind, actual):
    assert listed(kind) - actual == set(), "this breaks programs that rely on these"
    assert actual - listed(kind) == set(), f"add these to docs/surface.txt, after {kind!r}"


@pytest.mark.parametrize("kind", FIXED)
def test_names(kind):
    compare(kind, set(FIXED[kind]()))


@pytest.mark.parametrize("command", SAMPLES)
def test_json_keys(cli, command):
    printed = (cli(command, *words, "--json", status=None).out for words in SAMPLES[command])
    compare(f"json {command}", {key for each in printed for key in json_keys(json.loads(each))})
