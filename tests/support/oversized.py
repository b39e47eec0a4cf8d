"""Input past each limit at its true size, and a way to run commands under a cap."""

import gzip
import tarfile
from collections.abc import Callable
from typing import NamedTuple

MOST_MEMORY, MOST_CPU_SECONDS = 1 << 30, 60
# A program that runs `corelot COMMAND FILE` for each pair of its arguments.
CAPPED = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({MOST_MEMORY},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, ({MOST_CPU_SECONDS},) * 2)
from corelot.cli.main import execute
for words in zip(sys.argv[1::2], sys.argv[2::2]):
    print(execute(words))
"""
_CONTROLLER = (
    "---\n{apiVersion: apps/v1, kind: %s, metadata: {name: d%d}, "
    "spec: {replicas: 1000000, template: {spec: {containers: [{name: a}]}}}}\n"
)


class Case(NamedTuple):
    command: str
    content: Callable[[], str | bytes] | None
    """None for a stream without end."""
    message: str

    def file_in(self, folder, name):
        if self.content is None:
            return "/dev/zero"
        content = self.content()
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(folder / name)


def _entries(section, keys):
    return f"{section}:\n" + "".join(f"- {{name: a{n}, {keys}}}\n" for n in range(1000))


def _chain(link, length):
    return "x-a: [&a0 [1], " + "".join(link.format(n + 1, n) for n in range(length)) + "]"


def _archive(names):
    return b"".join(tarfile.TarInfo(name).tobuf() for name in names)


CASES = {
    "an endless file": Case("plan", None, "larger than 512Mi"),
    "values": Case("plan", lambda: "[" + "[]," * 10_000_001, "more than 20,000,000 values"),
    "nested JSON": Case("plan", lambda: "[" * 600 + "]" * 600, "more than 64 levels"),
    "JSON nested without end": Case("plan", lambda: "[" * 1_000_000, "more than 64 levels"),
    "nested YAML": Case("plan", lambda: "- " * 100_000, "more than 64 levels"),
    "nested aliases": Case("plan", lambda: _chain("&a{} [*a{}],", 2000), "more than 64 levels"),
    "aliases of aliases": Case(
        "plan", lambda: _chain("&a{0} [*a{1}, *a{1}],", 60), "aliases expand"
    ),
    "aliases of a long text": Case(
        "plan", lambda: f"x-a: [&a {'x' * 100_000}, {'*a,' * 100_000}]", "aliases expand"
    ),
    "a long key": Case("plan", lambda: f'{{"{"abc" * 10_000_000}": 1}}', "unknown key"),
    "a long CPU list": Case(
        "plan", lambda: f"agent:\n  reserved_cpus: {'1,' * 5_000_000}", "over 65,536 characters"
    ),
    "replicas": Case(
        "plan", lambda: _entries("workloads", "replicas: 999999999999"), "at most 1,000,000"
    ),
    "instances": Case(
        "plan", lambda: _entries("workloads", "replicas: 1000000"), "a plan takes 2,000,000"
    ),
    "pods of Deployments": Case(
        "plan",
        lambda: "".join(_CONTROLLER % ("Deployment", n) for n in range(1000)),
        "a plan takes 2,000,000",
    ),
    "nodes": Case(
        "plan",
        lambda: _entries("nodes", "count: 60000, machine: cores=2"),
        "nodes[1]: that makes 120,000 nodes",
    ),
    "labels of many nodes": Case(
        "plan",
        lambda: (
            "nodes:\n- name: a\n  count: 20000\n  machine: cores=2\n  labels:\n"
            + "".join(f"    l{n}: v\n" for n in range(20_000))
        ),
        "400,000,000 labels",
    ),
    "large machines": Case(
        "plan",
        lambda: (
            "nodes:\n"
            + "".join(f"- {{name: a{n}, machine: cores=8192 mhz=1-{n + 1}}}\n" for n in range(1000))
        ),
        "CPUs in different machines",
    ),
    "NUMA nodes of many nodes": Case(
        "plan",
        lambda: _entries("nodes", "count: 50, machine: cores=1024 numa=1024"),
        "NUMA nodes, if each",
    ),
    "CPUs": Case("plan", lambda: _entries("nodes", "machine: cores=999999999"), "most is 8192"),
    "NUMA nodes": Case(
        "plan", lambda: _entries("nodes", "machine: cores=2048 numa=2048"), "most is 1,024"
    ),
    "an endless machine": Case("topology", None, "larger than 256Mi"),
    "4 GiB, compressed": Case(
        "topology", lambda: gzip.compress(bytes(4 << 20)) * 1024, "decompressed: it is larger"
    ),
    "files in an archive": Case(
        "topology",
        lambda: gzip.compress(_archive(map(str, range(1000)))) * 301,
        "more than 300,000 files",
    ),
    "pieces of a Windows snapshot": Case(
        "topology",
        lambda: _archive(f"windows/processors/{n}" for n in range(65)) + bytes(1024),
        "more than 64 files",
    ),
    "XML entities": Case(
        "topology",
        lambda: '<!DOCTYPE t [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><topology>&b;</topology>',
        "declarations are not allowed",
    ),
    "XML elements": Case("topology", lambda: "<a>" * 300_001, "more than 300,000 elements"),
    "an XML prologue": Case("topology", lambda: "<?a>" * 5_000_000, "cut short or broken"),
    "a CPU mask": Case(
        "topology",
        lambda: (
            '<topology version="2.0"><object type="PU" os_index="0"/>'
            f'<object type="Core" cpuset="{"," * 1_000_000}"/></topology>'
        ),
        "ids above the highest",
    ),
    "lines of lscpu": Case("topology", lambda: "#\n" * 1_000_000, "more than 20,000 lines"),
    "columns of lscpu": Case("topology", lambda: "# CPU" + ",L1" * 1000, "more than 64 columns"),
}
