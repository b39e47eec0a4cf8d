"""A CPU goes offline after the agent has looked at the machine, and before it pins."""

import asyncio
import os
import subprocess

import pytest

from corelot.host.enforcer import ResourceSpec
from corelot.host.linux import procfs
from corelot.host.linux.affinity.enforcer import AffinityEnforcer
from corelot.model.cpuset import CpuSet, NumaSet
from tests.lab.kernel_view import cpus_of, proc
from tests.lab.machine import in_guests
from tests.support.live import eventually

pytestmark = in_guests("cgroup2")


@pytest.fixture
def sleeper(machine):
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            eventually(lambda: "nanosleep" in proc(process.pid, "wchan"))
            yield process.pid
        finally:
            process.kill()


def on(pid, cpus):
    return ResourceSpec(
        process=procfs.identify(pid), cpus=CpuSet.parse(cpus), numa_nodes=NumaSet.of([])
    )


@pytest.mark.parametrize(
    ("chosen", "lost", "wanted", "expected"),
    [
        ("6-8", "6-8", "2-4", "2-4"),
        ("6-8", "6-7", "7-9", "8-9"),
        ("6", "6", "7-9", "7-9"),
        ("7", "6", "7-9", "7"),
    ],
    ids=["all-it-was-given", "some-it-was-given", "its-own-pin", "beside-its-own-pin"],
)
def test_a_loss_is_not_taken_for_a_pin(machine, sleeper, chosen, lost, wanted, expected):
    enforcer = AffinityEnforcer("it is tested")
    asyncio.run(enforcer.enter("db.0", on(sleeper, "6-8")))
    os.sched_setaffinity(sleeper, CpuSet.parse(chosen))
    machine.unplug(CpuSet.parse(lost))
    enforcer.converge({"db.0": on(sleeper, wanted)})
    assert str(cpus_of(sleeper)) == expected
