import pytest
from msgspec.structs import replace

from corelot.advise.pool_load import PoolPart, loads
from corelot.advise.usage import Sample, Usage
from corelot.agent.state import attachment, reclaim, transitions, vms
from corelot.agent.state.after_restart import recover
from corelot.agent.state.instance import Phase
from corelot.agent.store.state_store import Store, Stored
from corelot.formats.config.workloads import read_workload
from corelot.host.enforcer import ProcessId
from corelot.model.errors import CorelotError
from corelot.model.tsc import Tsc
from tests.support.agents import running

HOST = Tsc(2_400_000_000)


def vm(**keys):
    return read_workload({"name": "vm", "type": "vm", "qos": "dedicated", "cpu": "2", **keys})


def at_rate(**keys):
    """Return the state with a VM that needs a rate, and runs at its host's."""
    state = replace(running(vm(reenlightenment=True, **keys)), host_tsc=HOST)
    return state.with_instance(replace(state.instances["vm.0"], tsc_hz=vms.rate_for(state, "vm.0")))


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({"tsc_hz": "2.4GHz"}, "updated"),
        ({"tsc_hz": "2.400001GHz"}, "restarted"),
        ({"cpu": "3"}, "restarted"),
        ({"migratable": False}, "updated"),
    ],
)
def test_only_another_rate_or_size_restarts_a_vm(keys, change):
    assert transitions.apply(at_rate(), [vm(reenlightenment=True, **keys)])[1] == {"vm.0": change}


@pytest.mark.parametrize(("measured", "rate"), [(2_400_002_000, HOST.hz), (2 * 10**9, 2 * 10**9)])
def test_after_a_reboot_it_starts_again_at_its_rate_if_that_still_fits(tmp_path, measured, rate):
    before = vms.with_vcpus(at_rate(), "vm.0", [(7, 0), (8, 0)])
    store = Store(tmp_path / "state.db")
    store.save(before)
    stored = store.load()
    store.close()
    assert stored.instances == before.instances
    topology = before.node_state.allocatable.topology
    after = recover(
        stored, before.settings, topology, node="n", boot="next", host_tsc=Tsc(measured)
    )
    assert (after.instances["vm.0"].phase, after.instances["vm.0"].vcpus) == (Phase.STARTING, ())
    assert vms.rate_for(after, "vm.0") == rate


def test_one_that_has_migrated_away_is_not_started_by_a_reboot():
    before = vms.with_migration(running(vm()), "vm.0", away=True)
    stored = Stored(
        instances=dict(before.instances), allocations=dict(before.node_state.allocations)
    )
    after = recover(
        stored, before.settings, before.node_state.allocatable.topology, node="n", boot="next"
    )
    assert (after.instances["vm.0"].phase, after.node_state.allocations) == (Phase.LOST, {})


def test_its_other_threads_count_as_use_of_share():
    sample = Sample(time=1, instances={"vm.0": Usage(2.0)}, emulators={"vm.0": Usage(0.7)})
    found = loads(reclaim.sizing_input_of(running(vm())), sample, {})
    assert found[PoolPart("share")].usage.cpu == 0.7


def test_run_takes_no_vm():
    with pytest.raises(CorelotError, match="use `corelot apply`"):
        attachment.attach(running(), vm(), ProcessId(1, 1))
