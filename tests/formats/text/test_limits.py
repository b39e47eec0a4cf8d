import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from corelot.agent.api.server import MAX_REQUEST_BYTES
from corelot.formats.text import fields, limits, yaml_tree
from corelot.formats.text.documents import parse_documents
from corelot.formats.topology import load, lscpu, windows_snapshot, xml_elements
from corelot.formats.topology.sysfs import archive, file_tree
from corelot.kube.agent.linux.nri.ttrpc import MAX_MESSAGE_BYTES
from corelot.kube.scheduler.queue import SchedulingQueue
from corelot.model import cpuset
from corelot.model.errors import InputError
from corelot.model.quantity import KIB, MIB
from tests.support.needs import REPOSITORY, need
from tests.support.oversized import CAPPED, CASES

STATED = {
    "A file": [limits.MAX_FILE_BYTES // MIB, limits.MAX_VALUES],
    "Nesting": [limits.MAX_DEPTH],
    "What aliases expand to": [limits.MAX_ALIASED_VALUES, limits.CHARACTERS_PER_VALUE],
    "A name": [fields.MAX_NAME_BYTES],
    "The id of a CPU or NUMA node": [cpuset.MAX_ID],
    "A CPU list": [cpuset.MAX_LIST_LENGTH],
    "NUMA nodes of a machine": [limits.MAX_NUMA_NODES],
    "`replicas`": [limits.MAX_REPLICAS],
    "A plan": [limits.MAX_NODES, limits.MAX_PLAN_INSTANCES],
    "Labels taints and resources": [limits.MAX_NODE_ATTRIBUTES],
    "NUMA nodes of a plan": [limits.MAX_PLAN_NUMA_NODES],
    "CPUs of different machines": [limits.MAX_MACHINE_CPUS],
    "An agent": [limits.MAX_AGENT_INSTANCES],
    "The queue of an auction": [
        inspect.signature(SchedulingQueue).parameters["most_queued"].default
    ],
    "A request to the agent": [MAX_REQUEST_BYTES // MIB],
    "A message of NRI": [MAX_MESSAGE_BYTES // MIB],
    "An archive": [load.MAX_INPUT_BYTES // MIB, archive.MAX_ENTRIES],
    "A path in an archive": [archive.MAX_PATH_LENGTH, archive.MAX_LINKS_FOLLOWED],
    "A kernel file": [file_tree.MAX_FILE_BYTES // KIB],
    "Windows' processor records": [windows_snapshot.MAX_PIECES * file_tree.MAX_FILE_BYTES // MIB],
    "XML": [load.MAX_TEXT_BYTES // MIB, xml_elements.MAX_ELEMENTS],
    "lscpu output": [load.MAX_TEXT_BYTES // MIB, lscpu.MAX_LINES, lscpu.MAX_COLUMNS],
}


def test_the_manual_states_the_limits_that_hold():
    page = (
        (REPOSITORY / "docs/files.md")
        .read_text()
        .partition("## Limits on input")[2]
        .replace(",", "")
    )
    rows = re.findall(r"^\| (.*?) \| (\d.*?) \|", page, re.MULTILINE)
    assert {what: [*map(int, re.findall(r"\d+", most))] for what, most in rows} == STATED


def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_cpu(tmp_path):
    need(sys.platform == "linux", "needs Linux's resource limits")
    words = [
        w for name, case in CASES.items() for w in (case.command, case.file_in(tmp_path, name))
    ]
    done = subprocess.run([sys.executable, "-c", CAPPED, *words], capture_output=True, text=True)
    said = [line for line in done.stderr.splitlines() if not line.endswith("reading...")]
    assert done.stdout.split() == ["2"] * len(CASES), said
    for case, file, line in zip(CASES.values(), words[1::2], said, strict=True):
        assert line.startswith(f"corelot: {file}")
        assert case.message in line


@pytest.mark.parametrize(
    "nested",
    [
        lambda levels: "[" * levels + "1" + "]" * levels,
        lambda levels: "- " * levels + "1",
        lambda levels: "- &a [[1]]\n- &b [*a]\n" + "- " * (levels - 3) + "*b",
    ],
    ids=["JSON", "YAML", "aliases"],
)
def test_every_way_to_nest_has_the_same_limit(nested):
    assert parse_documents(nested(limits.MAX_DEPTH).encode(), "f", Path())
    with pytest.raises(InputError, match="more than 64 levels"):
        parse_documents(nested(limits.MAX_DEPTH + 1).encode(), "f", Path())


def test_values_that_take_no_comma_or_line_are_counted_too(monkeypatch):
    monkeypatch.setattr(yaml_tree, "MAX_VALUES", 5)
    with pytest.raises(InputError, match="values; split the file"):
        parse_documents(b"- - - - - 1", "f", Path())


def test_our_instances_and_the_pods_of_daemonsets_add_up(cli, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PLAN_INSTANCES", 5)
    nodes = {"nodes": [{"name": "n", "count": 3, "machine": "cores=2"}]}
    daemons = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "d"}}
    daemons["spec"] = {"template": {"spec": {"containers": [{"name": "a"}]}}}
    cli("plan", nodes, daemons, {"workloads": [{"name": "a", "replicas": 2}]})
    refused = cli("plan", nodes, daemons, {"workloads": [{"name": "a", "replicas": 3}]}, status=2)
    assert "2.json:1: that makes 6 instances; a plan takes 5" in refused.err


def test_running_out_of_memory_is_a_message(cli, monkeypatch):
    monkeypatch.setattr("corelot.formats.text.sources.load", lambda *_: bytearray(1 << 60))
    assert "out of memory" in cli("plan", "any.yaml", status=1).err
