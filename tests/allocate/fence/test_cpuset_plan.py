import pytest

from corelot.allocate.fence.cpuset_plan import Fence, plan_cpusets
from corelot.model.cpuset import EMPTY
from tests.support.machines import cpus

ALL, DEDICATED = cpus("0-7"), cpus("2-5")
TREE = {
    "/init.scope": "",
    "/apart.slice": "6-7",
    "/caged.slice": "2-3",
    "/narrow.slice": "0-3",
    "/system.slice": "",
    "/system.slice/db.service": "",
    "/system.slice/ssh.service": "",
    "/system.slice/pinned.service": "1-2",
    "/system.slice/system-web.slice": "",
    "/system.slice/system-web.slice/web.service": "",
}
TOP = {"/init.scope": "0-1,6-7", "/narrow.slice": "0-1"}
INSIDE = {"/system.slice/ssh.service": "0-1,6-7", "/system.slice/pinned.service": "1"}


@pytest.mark.parametrize(
    ("managed", "expected"),
    [
        ({}, {"/system.slice": "0-1,6-7"}),
        ({"/system.slice/db.service": ""}, {"/system.slice": "0-1,6-7"}),
        (
            {"/system.slice/db.service": "2-3"},
            {"/system.slice": "0-3,6-7", **INSIDE, "/system.slice/system-web.slice": "0-1,6-7"},
        ),
        (
            {"/system.slice/system-web.slice/web.service": "0-7"},
            {**INSIDE, "/system.slice/db.service": "0-1,6-7"},
        ),
    ],
    ids=["no unit", "a shared unit", "a dedicated unit", "corelot's own cgroup"],
)
def test_each_cgroup_keeps_only_the_dedicated_cpus_that_managed_ones_in_it_need(managed, expected):
    fence = Fence(DEDICATED, ALL - DEDICATED, {path: cpus(each) for path, each in managed.items()})
    own = {path: cpus(each) for path, each in TREE.items()}
    wanted = plan_cpusets(own, fence, everything=ALL, online=ALL)
    assert {path: str(each) for path, each in wanted.items()} == TOP | expected


def test_a_partition_of_someone_else_keeps_its_cpus():
    own, rest = {"/realtime": cpus("6-7"), "/system.slice": EMPTY}, cpus("0-5")
    wanted = plan_cpusets(own, Fence(DEDICATED, rest - DEDICATED), everything=rest, online=ALL)
    assert wanted == {"/system.slice": cpus("0-1")}


def test_before_units_change_the_fence_only_gives_way():
    standing = Fence(cpus("2-3"), managed={"/a.slice/db": cpus("2")})
    taking = Fence(cpus("2-5"), managed={"/a.slice/db": cpus("2,4"), "/web": EMPTY})
    assert standing.opened_for(taking) is standing
    opened = standing.opened_for(Fence(cpus("3-5"), managed={"/a.slice/db": cpus("3")}))
    assert (opened.avoid, opened.managed) == (cpus("3"), {"/a.slice/db": cpus("2-3")})
    assert standing.opened_for(Fence()).avoid == EMPTY
