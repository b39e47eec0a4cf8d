"""Pause, throttle and demote whole pods, in their own cgroups. None of it outlasts the agent."""

import errno
import glob
from collections.abc import Iterator

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.store.state_store import Store
from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.linux.restore_on_exit import RestoreOnExit
from corelot.model.errors import CorelotError, explain
from corelot.model.quantity import MILLI

_PAUSED_MILLICORES, _PERIOD = 10, "cpu.cfs_period_us"


class PodLimitsFeature(HostFeature[BaseController]):
    """A value that the kubelet writes meanwhile becomes the one to restore."""

    def __init__(self, store: Store, boot: str, *, observe: bool) -> None:
        self._only_observes = observe
        self._journal = store.undo_journal("pod_limits", boot, str)
        self._written: dict[str, str] = {}
        self._on_exit = RestoreOnExit()

    def start(self, controller: BaseController) -> None:
        self._controller = controller
        controller.listeners.append(lambda _, __: self._follow())
        self._follow()

    async def run(self) -> None:
        try:
            while True:
                await self._controller.next_sample()
                self._follow()
        finally:
            self.restore()
            self._on_exit.close()

    def restore(self) -> list[str]:
        try:
            self._apply({})
        except (OSError, CorelotError) as error:
            return [f"a pod's quota or weight cannot be restored ({explain(error)})"]
        return []

    def _follow(self) -> None:
        with self._controller.problems.recording("the limits of pods"):
            self._journal.record(
                {
                    file: now
                    for file, ours in self._written.items()
                    if (now := pseudofs.read_or_empty(file)) not in ("", ours)
                }
            )
            self._apply({} if self._only_observes else dict(self._wanted()))

    def _wanted(self) -> Iterator[tuple[str, str]]:
        state, specs = self._controller.state, self._controller.wanted
        paused = (name for name in state.reclaimed if name in specs and specs[name].paused)
        for name in {*state.job_limits, *state.demoted, *paused}:
            folders = self._controller.enforcer.cgroup_folders(name)
            folder, unified = folders.get(UNIFIED) or folders.get("cpu"), UNIFIED in folders
            if not folder or not (wanted := specs.get(name)):
                continue
            if wanted.demoted:  # Not cpu.idle, under which the kubelet could write no weight.
                weight = cgroup_files.weight(0, unified=unified)
                yield f"{folder}/{weight.file}", weight.value
            # A frozen container would fail its probes and its stop, so a pause is a small quota.
            if millicores := _PAUSED_MILLICORES if wanted.paused else wanted.limits.millicores:
                # Under a lowered quota, version 1 would refuse the runtime a container's own.
                containers = () if unified else glob.glob(f"{glob.escape(folder)}/*/")
                limited = [each for each in containers if self._own_quota(each, unified)[0]]
                for each in limited or [f"{folder}/"]:
                    yield from self._quota_files(each, millicores, unified)

    def _quota_files(
        self, folder: str, millicores: int, unified: bool
    ) -> Iterator[tuple[str, str]]:
        """Those that keep their value are given too, so a moving quota leaves the journal alone."""
        own, period = self._own_quota(folder, unified)
        if not period:
            return
        is_lower = not own or own * MILLI > millicores * period
        if is_lower:  # The kernel takes no less than the least quota, but a longer period.
            period = max(period, cgroup_files.LEAST_QUOTA * MILLI // millicores)
        quota = cgroup_files.quota(millicores, period, unified=unified)
        yield (file := folder + quota.file), quota.value if is_lower else self._own(file)
        if not unified:
            yield folder + _PERIOD, str(period)

    def _own(self, file: str) -> str:
        return self._journal.get(file) or pseudofs.read_or_empty(file)

    def _own_quota(self, folder: str, unified: bool) -> tuple[int, int]:
        """Return it and its period, or 0 for each that the cgroup lacks."""
        file = folder + cgroup_files.quota(None, unified=unified).file
        own, _, period = self._own(file).partition(" ")
        period = period or self._own(folder + _PERIOD)
        return int(own) if own.isdigit() else 0, int(period or 0)

    def _apply(self, wanted: dict[str, str]) -> None:
        self._journal.record(
            {file: pseudofs.read_or_empty(file) or None for file in wanted.keys() - self._journal}
        )
        # Each quota before its period, so that a container never asks for more than its pod has.
        originals = dict(sorted(self._journal.items(), reverse=True))
        if wanted:
            self._on_exit.set(originals)
        for file, own in originals.items():
            try:
                if pseudofs.read(file) != (value := wanted.get(file, own)):
                    pseudofs.write(file, value)
                self._written[file] = value
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENODEV):  # The pod has gone.
                    raise
        self._journal.record(dict.fromkeys(self._journal.keys() - wanted.keys()))
        self._on_exit.set({file: own for file, own in originals.items() if file in wanted})
        self._written = {file: ours for file, ours in self._written.items() if file in wanted}
