"""Real processes on this machine, kept to two CPUs of different cores."""

import os
import sys

import pytest

from corelot.model.cpuset import CpuSet
from tests.support.live import corelot_as
from tests.support.needs import need


@pytest.fixture(scope="session")
def two_cpus():
    need(sys.platform == "linux", "needs Linux")
    from corelot.formats.topology.sysfs.topology import read_live
    from corelot.host.linux.affinity.enforcer import permitted

    machine = read_live().restricted_to(*permitted())
    cores = [core for core in machine.cores if core.isdisjoint(machine.isolated)]
    need(len(cores) >= 2, "needs two cores")
    # In the order in which dedicated work takes them.
    pair = sorted((core.first for core in cores[:2]), key=lambda cpu: cpu == 0)
    return pair, [cpu for cpu in machine.cpus if cpu not in pair]


def started(two_cpus, method, user=None):
    pair, others = two_cpus
    if method == "cgroups":
        need(os.geteuid() == 0, "needs root for cgroups")
    with corelot_as(user) as corelot:
        forced = {"cgroup_root": "none"} if method == "affinity" and not user else {}
        corelot.settings = {"reserved_cpus": others, **forced}
        corelot.pair = [str(cpu) for cpu in pair]
        corelot.both = str(CpuSet.of(pair))
        corelot.configure(corelot.settings)
        enforcement = corelot.status()["agent"]["enforcement"]
        need(enforcement.startswith(method[:6]), f"needs enforcement by {method}")
        yield corelot


@pytest.fixture
def cgroups(two_cpus):
    yield from started(two_cpus, "cgroups")


@pytest.fixture
def affinity(two_cpus):
    yield from started(two_cpus, "affinity")


@pytest.fixture
def nobody(two_cpus):
    yield from started(two_cpus, "affinity", "nobody")


@pytest.fixture(params=["cgroups", "affinity"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cgroups", "affinity", "nobody"])
def each(request):
    return request.getfixturevalue(request.param)
