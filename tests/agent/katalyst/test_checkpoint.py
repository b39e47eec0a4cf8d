from msgspec.structs import replace

from corelot.agent.katalyst import checkpoint
from corelot.agent.katalyst.codec import encode
from corelot.agent.katalyst.messages import AllocationInfo
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.katalyst import reported
from tests.support.machines import dedicated, request

STATE = running(
    workload("db", dedicated(2, lend=True)),
    workload("near", request(cpu=5, numa="bind")),
    workload("web", request(cpu=0.5, pool="front")),
    workload("batch", request("reclaimed")),
)


def allocations(state):
    groups = checkpoint.checkpoint(*reported(state)).entries.items()
    return {(key, part): each for key, group in groups for part, each in group.entries.items()}


def test_half_a_cpu_is_1_in_field_10_and_500_in_field_11():
    sent = encode(checkpoint.containers(*reported(STATE))["web.0"]["main"])
    assert sent.endswith(b"\x4a\x0cshared_cores" + b"\x50\x01" + b"\x58\xf4\x03" + b"\x60\x01")


def test_annotations_are_flattened():
    def annotations(name):
        found = dict(checkpoint.containers(*reported(STATE))[name]["main"].annotations)
        assert found.pop("corelot/pid") == str(STATE.instances[name].process.pid)
        return found.pop("katalyst.kubewharf.io/qos_level"), found

    assert annotations("db.0") == (
        "dedicated_cores",
        {"numa_binding": "true", "corelot/lend": "true"},
    )
    assert annotations("near.0") == ("shared_cores", {"numa_binding": "true", "numa_hint": "1"})
    assert annotations("web.0") == ("shared_cores", {"cpuset_pool": "front"})


def test_the_checkpoint_lists_the_cpus_of_pools_and_dedicated_work_only():
    found = allocations(STATE)
    assert found["reserve", ""] == AllocationInfo(False, "reserve", {0: "0,8"}, {0: "0,8"})
    assert found["db.0", "main"] == AllocationInfo(False, "dedicated", {0: "1,9"}, {0: "1,9"})
    assert found["web.0", "main"] == AllocationInfo(owner="front")
    assert found["batch.0", "main"] == AllocationInfo(owner="reclaim")
    assert found["near.0", "main"] == AllocationInfo(owner="share-NUMA1")
    assert list(found["share-NUMA1", ""].assignments) == [1]
    assert list(found["share", ""].assignments) == [0]


def test_work_that_ramps_up_has_no_owner_unless_it_is_bound():
    state = STATE
    for name in ("web.0", "near.0"):
        state = state.with_instance(replace(state.instances[name], ramping=True))
    found = allocations(state)
    assert found["web.0", "main"] == AllocationInfo(ramp_up=True)
    assert found["near.0", "main"] == AllocationInfo(ramp_up=True, owner="share-NUMA1")


def test_get_advice_lists_the_cpus_of_reclaimed_work_too():
    entries = checkpoint.advice_request(*reported(STATE)).entries
    batch, reclaim = entries["batch.0"].entries["main"], entries["reclaim"].entries[""]
    assert batch.allocation.assignments == reclaim.allocation.assignments != {}
    assert batch.metadata.qos_level == "reclaimed_cores"
    assert entries["web.0"].entries["main"].allocation.assignments == {}


def test_a_pool_may_be_called_like_an_instance():
    found = allocations(running(workload("web", request(pool="web.0"))))
    assert {("web.0", ""), ("web.0", "main")} <= found.keys()
