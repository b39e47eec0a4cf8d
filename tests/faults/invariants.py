"""What must hold of a simulated agent, judged from its state file and from the host."""

from corelot.agent.state.instance import FINISHED, Phase, StopReason
from corelot.agent.store.state_store import header_of, read_stored
from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.node_fit import fit
from corelot.model.cpuset import EMPTY
from corelot.model.workload import WorkloadType


class Witness:
    def __init__(self, home):
        self._home, self.host = home, None
        self.asked = {}
        """The workload of each instance, by the requests that were acknowledged."""
        self.unanswered = None
        """What that would be, had the request that a crash cut short been stored."""
        self._spent, self._held = {}, {}
        self._ever = []

    def starts(self, name, workload, process):
        """A command is about to run."""
        stored = read_stored(self._home.state).instances[name]
        assert stored.process == process.id, f"{name} runs before its pid is stored"
        assert process.cpus or process.paused, f"{name} runs before it is confined"
        twins = [each for each in self.host.living() if each.name == name]
        assert not twins, f"{name} runs twice at once"
        process.name = name
        if workload.type is WorkloadType.TASK:
            command = workload.launch.command
            assert self._spent.get(name) != command, f"the task {name} runs a second time"
            self._spent[name] = command

    def stores(self, state):
        """A task may run again only if the agent itself has cut it short."""
        for name, each in state.instances.items():
            if each.ending:
                self._spent.pop(name, None)

    def check_always(self):
        """Return what is stored. No agent need be running."""
        stored = read_stored(self._home.state)
        kept = {
            name: each.wanted
            for name, each in stored.instances.items()
            if not each.attached and each.ending is not StopReason.REMOVE
        }
        failed = {each.workload.name for each in stored.instances.values() if each.rollout_error}
        assert any(
            self._is_kept(asked, kept, failed)
            for asked in (self.asked, self.unanswered)
            if asked is not None
        ), "a request was lost, or half stored"
        self.asked, self.unanswered = kept, None
        self.stores(stored)
        known = {each.process for each in stored.instances.values()}
        for process in self.host.living():
            assert not process.command or process.id in known, f"{process.name} was forgotten"
        return stored

    def _is_kept(self, asked, kept, failed):
        """A workload whose rollout has failed may be back at what was asked earlier."""
        self._ever += [each for each in asked.values() if each not in self._ever]
        return kept.keys() <= asked.keys() and all(
            kept.get(name) == each
            or (each.name in failed and kept.get(name) in (None, *self._ever))
            for name, each in asked.items()
        )

    def check_agent(self, service):
        stored, state = self.check_always(), service.controller.state
        in_force = state.instances, state.node_state.allocations, header_of(state)
        assert (stored.instances, stored.allocations, stored.header) == in_force, (
            "it was not stored"
        )
        self._check_books(state)
        self._check_exclusive_cpus_stay(state)
        self._check_processes(service)

    def check_calm(self, service):
        """Nothing has failed or changed for a while, so nothing may be left to do."""
        state = service.controller.state
        assert not service.problems(), service.problems()
        assert state.node_state.allocatable.topology is self.host.topology
        assert not any(each.tampered for each in self.host.living() if each.alive and each.cpus)
        for name, each in state.instances.items():
            assert each.ending in (None, StopReason.EVICT), f"{name} never ends"
            if each.workload.request.qos == "reclaimed":  # The guard is never done with these.
                continue
            if each.phase is Phase.QUEUED:
                place = None if each.workload.gang else fit(state.node_state, each.workload.request)
                assert not isinstance(place, Allocation), f"{name} waits, and there is room for it"
            elif each.phase not in FINISHED and state.placement(name).cpus:
                assert each.phase is Phase.RUNNING, f"{name} is stuck in {each.phase}"
                assert service.controller.enforcer.members(name), (
                    f"the end of {name} went unnoticed"
                )
        with_process = {name for name, each in state.instances.items() if each.process}
        assert service.controller.enforcer.trees.keys() == with_process
        assert not service.admission._due, "some work was never tried"
        assert not list(self._home.held.iterdir()), "a gate's note was left behind"

    def _check_books(self, state):
        node_state, taken = state.node_state, EMPTY
        anew = NodeState.empty(node_state.allocatable).with_allocations(node_state.allocations)
        assert (anew.unallocated, anew.demand) == (node_state.unallocated, node_state.demand), (
            "CPUs have leaked"
        )
        for name, each in state.instances.items():
            is_placed = each.phase not in (Phase.QUEUED, *FINISHED)
            assert is_placed == (name in node_state.allocations), f"{name} is {each.phase}"
        for name, allocation in node_state.allocations.items():
            assert allocation.cpus.isdisjoint(taken), f"{name} has another's exclusive CPUs"
            assert allocation.cpus <= node_state.allocatable.eligible, (
                f"{name} has reserved or offline CPUs"
            )
            taken |= allocation.cpus

    def _check_exclusive_cpus_stay(self, state):
        before, self._held = self._held, {}
        for name, allocation in state.node_state.allocations.items():
            if allocation.cpus and (process := state.instances[name].process):
                key = self.host.boots, process, allocation.request
                still_there = before.get(key, EMPTY) & state.node_state.allocatable.eligible
                assert still_there <= allocation.cpus, f"{name} was moved unasked"
                self._held[key] = allocation.cpus

    def forget_cpus(self):
        """They may leave and return between two looks."""
        self._held = {}

    def _check_processes(self, service):
        state, shown = service.controller.state, service.status()["placed"]
        for process in self.host.living():
            name = process.name
            if not process.command or process.tampered or name in service.controller.problems:
                continue
            entry, instance = shown[name], state.instances[name]
            if instance.ending and not entry["cpus"]:  # It borrows some, to take its signal.
                continue
            assert process.paused == (not entry["cpus"]), f"{name} is {entry['state']}"
            assert process.paused or str(process.cpus) == entry["cpus"], f"{name} is elsewhere"
            for other, allocation in state.node_state.allocations.items():
                borrows = allocation.request.lend and entry["pool"] == "reclaim"
                if other != name and not process.paused and not borrows:
                    assert process.cpus.isdisjoint(allocation.cpus), (
                        f"{name} is on the CPUs of {other}"
                    )
