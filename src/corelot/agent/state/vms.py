"""What the agent decides for VMs. No I/O."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.allocate.placement import split_cores
from corelot.auction.node_filters import mismatch
from corelot.model.errors import CorelotError
from corelot.model.quantity import MILLI
from corelot.model.refusal import counted
from corelot.model.tsc import best_rate


def rate_for(state: State, name: str) -> int | None:
    """Return the rate to start a VM at: the configured, or that of its last run, or the host's."""
    instance, host = state.instances[name], state.attributes.tsc
    workload, rate = instance.workload, instance.workload.constraints.tsc_hz
    if workload.lacks_rate and host:
        kept = instance.tsc_hz if instance.tsc_hz and host.starts(instance.tsc_hz) else None
        rate = kept or state.settings.auction.tsc_hz or best_rate([host])
    if refusal := mismatch(
        state.node, state.attributes, workload.constrained(tsc_hz=rate).constraints
    ):
        raise CorelotError(f"it {refusal.message}")
    return rate


def with_vcpus(state: State, name: str, vcpus: Sequence[tuple[int, Hashable]]) -> State:
    """Record the thread of each vCPU, which comes with its guest core, or raise."""
    instance = state.instances[name]
    wanted, threads = instance.workload.request.millicores // MILLI, {t for t, _ in vcpus}
    if len(vcpus) != wanted:
        raise CorelotError(
            f"QEMU has {counted(len(vcpus), 'vCPU')} and cpu is {wanted}; make -smp and cpu agree"
        )
    if len(threads) < wanted:
        raise CorelotError(
            f"QEMU runs {wanted} vCPUs on {counted(len(threads), 'thread')}, and each needs its "
            "own; use KVM, or -accel tcg,thread=multi"
        )
    cores: dict[Hashable, tuple[int, ...]] = {}
    for thread, core in vcpus:
        cores[core] = (*cores.get(core, ()), thread)
    return state.with_instance(replace(instance, vcpus=tuple(cores.values())))


def with_migration(state: State, name: str, *, away: bool) -> State:
    """QEMU stays after a migration, and is the way back if the destination has failed."""
    message = "its guest has migrated away; stop it once that runs there" * away
    return state.with_instance(replace(state.instances[name], migrated=away, message=message))


def sibling_warning(state: State, name: str) -> str:
    cores, topology = state.instances[name].vcpus, state.topology
    if not (split := split_cores(cores, state.vcpu_pins(name), topology)):
        return ""
    return f"the threads of {counted(split, 'guest core')} are not siblings on the host"
