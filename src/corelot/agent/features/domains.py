"""Pin the threads and bind the memory of libvirt's domains, through libvirt, and undo that."""

import asyncio
import logging
import threading
from collections import defaultdict
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.state import domains, vms
from corelot.agent.state.agent_state import State
from corelot.agent.store.state_store import Store
from corelot.formats.libvirt_domain import MOVABLE, Domain, Pins
from corelot.formats.report.entries import Json
from corelot.host.conflicts import ConflictBackoff, conflict_message
from corelot.host.enforcer import ProcessId
from corelot.host.linux import procfs
from corelot.host.linux.adoption import libvirt
from corelot.model.cpuset import EMPTY, NumaSet
from corelot.model.errors import CorelotError

log = logging.getLogger(__name__)

_CHECK_SECONDS, _RETRY_SECONDS = 2.0, 5.0


class OriginalDomain(Struct, frozen=True):
    """A running domain as it was found."""

    name: str
    process: ProcessId
    pins: Pins
    """Its `memory` is empty until corelot binds that."""


class DomainPins(HostFeature[Controller]):
    """`AdoptionFeature` finds the domains and confines each as a whole. This pins inside them."""

    _controller: Controller

    def __init__(self, store: Store, boot: str, *, observe: bool) -> None:
        self._journal = store.undo_journal("domains", boot, OriginalDomain)
        self._observe = observe
        self._applied: dict[str, tuple[Domain, Pins, dict[int, int]]] = {}
        """The domain, its pins, and the thread of each vCPU, by instance."""
        self._conflicts = ConflictBackoff()
        # A thread goes on when its task is cancelled.
        self._changing = defaultdict[str, threading.Lock](threading.Lock)

    def start(self, controller: Controller) -> None:
        self._controller = controller

    async def run(self) -> None:
        """Restore what could not be when it was let go, since libvirt was away."""
        await self._controller.until(lambda _: bool(self._journal))
        while True:
            for name in self._journal.keys() - self._controller.wanted.keys():
                await self.release(name)
            await asyncio.sleep(_RETRY_SECONDS)

    def add_to_status(self, document: Json, state: State) -> None:
        for name in self._applied.keys() & document["placed"].keys():
            if warning := domains.migration_warning(state, self._applied[name][0]):
                document["placed"][name] |= {"warning": warning, "migratable": False}

    def restore(self) -> list[str]:
        left = []
        for name, original in list(self._journal.items()):
            try:
                self._put_back(original)
                self._journal.record({name: None})
            except CorelotError as error:
                left.append(f"the domain {original.name} cannot be restored ({error})")
        return left

    async def find(self, domain: str) -> tuple[ProcessId | None, str]:
        """Return its QEMU once libvirt takes changes for it, and what to say until then."""
        if not (process := libvirt.process_of(domain)):
            return None, f"no domain called {domain} is running here"
        try:
            if await asyncio.to_thread(libvirt.is_arriving, domain):
                return None, f"the domain {domain} is still starting or migrating"
        except CorelotError as error:
            return None, str(error)
        return process, ""

    async def check(self, name: str) -> None:
        """Refuse a domain before anything of it is changed."""
        called = self._controller.state.instances[name].workload.launch.domain
        domain = await asyncio.to_thread(libvirt.describe, called)
        if name in (state := self._controller.state).allocations:
            domains.check(state, name, domain)

    async def apply(self, name: str) -> None:
        """Raise `CorelotError` if the domain cannot have what it should."""
        controller, instance = self._controller, self._controller.state.instances[name]
        called, process = instance.workload.launch.domain, controller.wanted[name].process
        domain = await asyncio.to_thread(libvirt.describe, called)
        threads = libvirt.vcpu_threads(process.pid)
        pins = self._wanted(name, domain)
        self._record(name, domain, threads)
        if not self._observe and pins.emulator:
            memory = await self._store_original(name, OriginalDomain(called, process, pins), domain)
            await asyncio.to_thread(self._pin, called, replace(pins, memory=memory))
        self._applied[name] = domain, pins, threads

    async def keep(self, name: str) -> None:
        """Follow the pools, and repair drift. This never returns."""
        problems = self._controller.problems
        while True:
            with problems.recording(subject := f"the pins of {name}"):
                if name not in self._applied or self._is_stale(name):
                    self._applied.pop(name, None)
                    await self.apply(name)
            if name in self._applied:
                cause = domains.tsc_problem(self._controller.state, name, self._applied[name][0])
                problems.set(f"the TSC of {name}", cause)
            if subject in problems:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._controller.next_change()

    async def release(self, name: str) -> None:
        """If libvirt is away, the original stays stored for a later try."""
        problems = self._controller.problems
        self._applied.pop(name, None)
        self._conflicts.forget(name)
        problems.set(f"the TSC of {name}", None)
        with problems.recording(f"the pins of {name}", "they cannot be restored: "):
            if original := self._journal.get(name):
                await asyncio.to_thread(self._put_back, original)
                self._journal.record({name: None})

    def _wanted(self, name: str, domain: Domain) -> Pins:
        controller = self._controller
        return domains.wanted_pins(controller.state, name, controller.wanted[name], domain)

    def _is_stale(self, name: str) -> bool:
        """Drift shows in /proc, so libvirt is not asked while all is well."""
        domain, pins, threads = self._applied[name]
        pid = self._controller.wanted[name].process.pid
        if libvirt.vcpu_threads(pid) != threads or self._wanted(name, domain) != pins:
            return True
        pinned = {thread: pins.vcpus.get(vcpu) for vcpu, thread in threads.items()}
        masks = () if self._observe or not pins.emulator else procfs.thread_masks(pid)
        if all(mask == pinned[t] if t in pinned else mask <= pins.emulator for t, mask in masks):
            return False
        if name in self._conflicts.yielded():
            raise CorelotError(conflict_message("them", []))
        log.info("%s: repairing its pins", name)
        self._conflicts.repaired(name)
        self._controller.repairs += 1
        return True

    def _record(self, name: str, domain: Domain, threads: dict[int, int]) -> None:
        before = state = self._controller.state
        if state.allocations[name].request.pins_vcpus:
            pid = self._controller.wanted[name].process.pid
            vcpus = [(threads.get(n, pid), core[0]) for core in domain.cores for n in core]
            state = vms.with_vcpus(state, name, vcpus)
        instance = replace(state.instances[name], tsc_hz=domain.tsc_hz)
        if instance != before.instances[name]:
            self._controller.commit(state.with_instance(instance))

    async def _store_original(self, name: str, new: OriginalDomain, domain: Domain) -> NumaSet:
        """Return the nodes for its memory: the new ones, or its own if it is no longer bound."""
        original = self._journal.get(name)
        if original and original.process != new.process:
            await asyncio.to_thread(self._put_back, original)  # It may be another domain.
            original = None
        own = domain
        if not original and domain.is_marked:  # The pins came along from another host, or a file.
            own = await asyncio.to_thread(libvirt.describe, new.name, as_defined=True)
        if original:
            pins = original.pins
        else:
            nowhere = Pins({}, EMPTY, {})
            pins = nowhere if own.is_marked else own.pins
            is_ours = domain.is_marked and domain.memory_mode == MOVABLE
            pins = replace(pins, memory=(pins.memory or libvirt.all_nodes()) if is_ours else EMPTY)
        if new.pins.memory and not pins.memory:
            pins = replace(pins, memory=domain.pins.memory or libvirt.all_nodes())
        self._journal.record({name: replace(new, pins=pins)})
        return new.pins.memory or pins.memory

    def _pin(self, domain: str, pins: Pins) -> None:
        with self._changing[domain]:
            libvirt.pin(domain, pins, mark=True)

    def _put_back(self, original: OriginalDomain) -> None:
        if not procfs.is_alive(original.process):
            return
        try:
            with self._changing[original.name]:
                pins = original.pins.for_threads_of(libvirt.describe(original.name).pins)
                if procfs.is_alive(original.process):
                    libvirt.pin(original.name, pins, mark=False)
        except CorelotError:
            if procfs.is_alive(original.process):
                raise
