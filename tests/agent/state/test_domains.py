"""What a libvirt domain is given, and why it may not be."""

import pytest

from corelot.agent.state import domains, transitions
from corelot.formats.config.workloads import read_workload
from corelot.formats.libvirt_domain import Pins, read_domain
from corelot.formats.text.fields import FieldError
from corelot.host.enforcer import ProcessId
from corelot.model.errors import CorelotError
from corelot.model.quantity import GIB
from tests.support.agents import running
from tests.support.machines import cpus, even

XML = """<domain><memory unit='KiB'>{}</memory><vcpu current='4' cpuset='0-7,^3'>8</vcpu>
<iothreads>2</iothreads><cpu><topology threads='2'/>{}</cpu>{}</domain>"""
DEDICATED = {"qos": "dedicated", "cpu": "4", "whole_cores": "true"}


def domain(more="", *, feature="", kib=1024):
    return read_domain(XML.format(kib, feature, more))


def adopted(**keys):
    state, _ = transitions.apply(
        running(topology=even(memory=GIB)), [read_workload({"name": "vm", "domain": "a", **keys})]
    )
    state = transitions.admit_queued(state)
    return state.with_instance(state.instances["vm.0"].started(ProcessId(2, 2)))


def pins(found, **keys):
    state = adopted(**keys)
    return domains.wanted_pins(state, "vm.0", state.resource_specs()["vm.0"], found)


def test_a_thread_without_a_pin_has_the_cpus_of_the_domain():
    found = domain("<cputune><vcpupin vcpu='1' cpuset='5'/></cputune>").pins
    own = cpus("0-2,4-7")
    assert found == Pins({0: own, 1: cpus("5"), 2: own, 3: own}, own, {1: own, 2: own})


def test_guest_siblings_get_host_siblings_and_other_threads_none_of_their_cpus():
    wanted = pins(domain(), **DEDICATED, numa="bind")
    assert [*map(str, wanted.vcpus.values())] == ["1", "9", "2", "10"]
    assert wanted.emulator.isdisjoint(cpus("1-2,9-10"))
    assert (wanted.iothreads, wanted.memory) == (dict.fromkeys((1, 2), wanted.emulator), cpus("0"))


def test_a_shared_domain_runs_in_its_pool_as_a_whole():
    wanted = pins(domain(), cpu="1")
    assert ({*wanted.vcpus.values()}, wanted.memory) == ({wanted.emulator}, cpus(""))


def test_memory_is_bound_only_where_it_fits_and_where_libvirt_can_move_it():
    strict = domain("<numatune><memory nodeset='1'/></numatune>")
    assert not pins(strict, **DEDICATED, numa_nodes="1").memory
    with pytest.raises(CorelotError, match="strict <numatune> for NUMA node 1"):
        pins(strict, **DEDICATED, numa_nodes="0")
    with pytest.raises(CorelotError, match="has 1Ti, more than NUMA node 0 has left"):
        pins(domain(kib=1 << 30), **DEDICATED, numa_nodes="0")


def test_an_invariant_tsc_without_a_rate_cannot_migrate():
    feature, state = "<feature policy='require' name='invtsc'/>", adopted()
    assert "cannot migrate" in domains.migration_warning(state, domain(feature=feature))
    timer = "<clock><timer name='tsc' frequency='2400000000'/></clock>"
    assert not domains.migration_warning(state, domain(timer, feature=feature))


@pytest.mark.parametrize(
    "keys",
    [
        {"domain": "../x"},
        {"command": ["qemu"]},
        {"type": "service"},
        {"replicas": "2"},
        {"start_timeout": "5s"},
        {"stop_timeout": "5s"},
    ],
)
def test_what_only_libvirt_decides_is_refused(keys):
    with pytest.raises(FieldError) as refusal:
        read_workload({"name": "vm", "domain": "a", **keys})
    assert refusal.value.path == tuple(keys)
