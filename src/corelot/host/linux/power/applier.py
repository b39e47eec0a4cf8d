"""Make sysfs follow a power plan, and put back what was there.

The kernel accepts any limit, applies it a little later, and then shows what is in effect. So a
value that reads back wrong is written once, and again only if it changes.
"""

import errno
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from corelot.allocate.power.plan import NO_PLAN, PowerPlan
from corelot.host.conflicts import ConflictBackoff, conflict_message
from corelot.host.linux import procfs
from corelot.host.linux.power.files import (
    EPP,
    HARDWARE_LIMITS,
    MIN_PERCENT,
    PSTATE,
    DesiredSettings,
    PowerFiles,
    Settings,
    target_of,
)
from corelot.host.undo_journal import UndoJournal
from corelot.model.topology import PREFERENCES

# Checking a few in turn keeps the idle cost the same however many CPUs there are.
_CHECKS_PER_ROUND = 16
_READ_BACK_PAUSES = (0.001, 0.004, 0.015, 0.08)


class _Attempt(NamedTuple):
    value: str
    seen: str | None
    error: str = ""


class PowerApplier:
    """Writes what differs, reads it back, and repairs drift."""

    def __init__(self, files: PowerFiles, journal: UndoJournal[Settings]) -> None:
        """The journal has the original settings by folder."""
        self.files, self.journal = files, journal
        self.writes = 0
        self._desired: dict[str, DesiredSettings] = {}
        self._attempts: dict[str, dict[str, _Attempt]] = {}
        self._turns: deque[str] = deque()
        self._conflicts = ConflictBackoff()
        self._suspects: list[str] = []

    def apply(self, plan: PowerPlan) -> None:
        """Write the folders for which the plan differs from the last."""
        before, self._desired = self._desired, self.files.desired(plan, self.journal)
        folders = dict.fromkeys([*self._desired, *self.journal])
        changed = [f for f in folders if f not in before or before[f] != self._desired.get(f)]
        self._converge(changed, afresh=True)

    def start_over(self) -> None:
        """After a change of the machine, have the next `apply` look at everything."""
        self.files, self._desired = PowerFiles(self.files.root), {}

    def check(self) -> int:
        """Repair some of the folders, and return how many files had drifted."""
        if not self._turns:
            self._turns.extend(dict.fromkeys([*self._desired, *self.journal]))
        turn = [self._turns.popleft() for _ in range(min(_CHECKS_PER_ROUND, len(self._turns)))]
        writes, yielded = self.writes, self._conflicts.yielded()
        for folder in self._converge([f for f in turn if f not in yielded], afresh=False):
            self._conflicts.repaired(folder)
        if not self._conflicts.yielded() <= yielded:
            self._suspects = procfs.conflicting_daemons()
        return self.writes - writes

    def restore(self) -> None:
        """Put everything back. What cannot be put back now stays in the journal."""
        self.apply(NO_PLAN)
        self._converge(list(self.journal), afresh=False)

    def failures(self) -> list[str]:
        found = self._report(
            lambda _, tried: tried.error and f"cannot be {tried.value}: {tried.error}"
        )
        unread = {
            f"{each.subject}: {file} cannot be read, so it is not set": None
            for folder, each in self._desired.items()
            if folder in self.journal
            for file in each.settings.keys() - self.journal[folder].keys()
        }
        found += unread
        if yielded := sorted(self._conflicts.yielded() & self._desired.keys()):
            more = f" and {len(yielded) - 1} more" * (len(yielded) > 1)
            found.append(conflict_message(yielded[0] + more, self._suspects))
        return found

    def clamps(self) -> list[str]:
        def describe(file: str, tried: _Attempt) -> str:
            # `default` and numbers read back as the word that they stand for.
            alias = file == EPP and tried.value not in PREFERENCES[1:]
            alias |= file == MIN_PERCENT  # The kernel raises 0 to the hardware's minimum.
            clamped = tried.seen not in (None, tried.value) and not tried.error and not alias
            return f"is held at {tried.seen} by the kernel, not {tried.value}" * clamped

        is_capped = self._desired and self.files.read(PSTATE, "no_turbo") == "1"
        no_turbo = "turbo is off (intel_pstate/no_turbo), so no CPU goes above its base speed"
        return self._report(describe) + [no_turbo] * bool(is_capped)

    def _report(self, describe: Callable[[str, _Attempt], str]) -> list[str]:
        """Say each thing once, however many folders it is true of."""
        folders: dict[str, list[str]] = {}
        for folder, attempts in self._attempts.items():
            desired = self._desired.get(folder)
            for file, attempt in attempts.items():
                if text := describe(file, attempt):
                    subject = desired.subject if desired else "the original settings"
                    folders.setdefault(f"{subject}: {file} {text}", []).append(folder)
        return [
            f"{text} (in {first}" + f" and {len(more)} more" * bool(more) + ")"
            for text, (first, *more) in folders.items()
        ]

    def _converge(self, folders: Collection[str], *, afresh: bool) -> set[str]:
        """Return the folders that were written."""
        self._store_originals(folders)
        targets = {
            folder: target_of(self._desired[folder], kept) if folder in self._desired else kept
            for folder in folders
            if (kept := self.journal.get(folder))
        }
        written = [
            (folder, file)
            for folder, target in targets.items()
            for file in self.files.in_safe_order(folder, target)
            if self._set(folder, file, target[file], afresh)
        ]
        self._read_back(written)
        released = (folder for folder in targets if folder not in self._desired)
        if done := {folder for folder in released if self._is_restored(folder, exactly=afresh)}:
            self.journal.record(dict.fromkeys(done))
            for folder in done:
                self._attempts.pop(folder, None)
        return {folder for folder, _ in written}

    def _store_originals(self, folders: Iterable[str]) -> None:
        """A folder that is new to a plan, or that has more files in it than before."""
        found = {}
        for folder in filter(self._desired.__contains__, folders):
            known = self.journal.get(folder, {})
            files = [file for file in self._desired[folder].files if file not in known]
            read = {file: text for file in files if (text := self.files.read(folder, file))}
            # If the first is unreadable by now, its CPUs have just gone offline.
            if read and (len(read) == len(files) or self.files.read(folder, next(iter(read)))):
                found[folder] = read
        self.journal.record({f: {**self.journal.get(f, {}), **read} for f, read in found.items()})
        if clamped := self._only_clamped(found):
            self.journal.record({f: {**self.journal[f], **ends} for f, ends in clamped.items()})

    def _only_clamped(self, found: Mapping[str, Settings]) -> dict[str, Settings]:
        """Return the hardware's limits in place of those that nobody had asked for.

        The kernel shows the limit in effect. One that stays when the widest is asked for comes from
        heat or firmware, and to write it back would make it last.
        """
        asked = {
            (folder, file): widest
            for folder, read in found.items()
            for file, end in HARDWARE_LIMITS.items()
            if file in read and (widest := self.files.read(folder, end)) not in (None, read[file])
        }
        unmoved = []
        for (folder, file), widest in asked.items():
            with suppress(OSError):
                self.files.write(folder, file, str(widest))
                unmoved.append((folder, file))
        for pause in _READ_BACK_PAUSES:
            time.sleep(pause if unmoved else 0)
            unmoved = [
                (f, file) for f, file in unmoved if self.files.read(f, file) == found[f][file]
            ]
        clamped: dict[str, Settings] = {}
        for folder, file in unmoved:
            clamped.setdefault(folder, {})[file] = str(asked[folder, file])
        return clamped

    def _set(self, folder: str, file: str, value: str, afresh: bool) -> bool:
        attempts = self._attempts.setdefault(folder, {})
        actual, last = self.files.read(folder, file), attempts.get(file)
        if actual is None:
            attempts.pop(file, None)
            return False
        # A request for another value stands in the kernel, even while it is not in effect.
        stands = last and last.value != value and not last.error and file != EPP
        if actual == value and not stands:
            attempts[file] = _Attempt(value, actual)
            return False
        if last and (last.value, last.seen) == (value, actual) and not (afresh and last.error):
            return False
        try:
            self._write(folder, file, value)
        except OSError as error:
            attempts[file] = _Attempt(value, actual, error.strerror or str(error))
            return False
        attempts[file] = _Attempt(value, actual)
        self.writes += 1
        return True

    def _write(self, folder: str, file: str, value: str) -> None:
        try:
            self.files.write(folder, file, value)
        except OSError as error:
            # Older versions of amd-pstate list this preference, and refuse it.
            if (file, value, error.errno) != (EPP, "default", errno.EINVAL):
                raise
            self.files.write(folder, file, "balance_performance")

    def _read_back(self, written: list[tuple[str, str]]) -> None:
        """Wait briefly for each write to show, as what was asked or at least as a change."""
        for pause in (*_READ_BACK_PAUSES, 0):
            waiting = []
            for folder, file in written:
                before, now = self._attempts[folder][file], self.files.read(folder, file)
                self._attempts[folder][file] = before._replace(seen=now)
                if now == before.seen != before.value and file != EPP:
                    waiting.append((folder, file))
            if not (written := waiting):
                return
            time.sleep(pause)

    def _is_restored(self, folder: str, *, exactly: bool) -> bool:
        """A write may still be on its way, and must not be taken for the next original."""
        if not self.files.exists(folder):  # Its driver was unloaded.
            return True
        original = self.journal[folder]
        now = {file: self.files.read(folder, file) for file in original}
        failed = any(attempt.error for attempt in self._attempts.get(folder, {}).values())
        return now == original or (not exactly and all(now.values()) and not failed)
