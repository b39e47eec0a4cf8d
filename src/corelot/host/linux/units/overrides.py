"""Set a unit's runtime properties, and put back what was there."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from corelot.host.linux import pseudofs
from corelot.host.linux.owner_file import OwnerFile
from corelot.host.linux.units import inherited_affinity, properties as unit_properties
from corelot.host.linux.units.priorities import ATTRIBUTES, OwnValues
from corelot.host.linux.units.properties import CPUS, NODES, Properties
from corelot.host.linux.units.unit import Unit
from corelot.host.undo_journal import UndoJournal
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

_OUR_DROP_IN, _OWNER_FILE = "zz-corelot.conf", "corelot-home"
_EVERYTHING = {CPUS: "/sys/devices/system/cpu/possible", NODES: "/sys/devices/system/node/possible"}


class OriginalUnit(Struct, frozen=True):
    """A unit as it was found, as far as corelot has changed it."""

    folder: str
    properties: Properties = {}
    files: dict[str, str] = {}
    """The drop-ins that were in the folder for those properties."""
    priorities: dict[str, OwnValues] = {}
    """Those of its threads, by attribute."""
    widened: bool = False
    """Its threads have lost the affinity that they inherited from systemd."""

    @property
    def is_restored(self) -> bool:
        """It then stays stored only because systemd still lists the drop-ins that were removed."""
        return self == OriginalUnit(self.folder)


class UnitOverrides:
    """Stores what a unit and its threads have before it changes that."""

    def __init__(self, journal: UndoJournal[OriginalUnit], home: str) -> None:
        self.journal, self._home = journal, home

    @property
    def restored(self) -> list[str]:
        return [name for name, each in self.journal.items() if each.is_restored]

    def held(self, unit: str) -> Properties:
        """Return its own values of the properties that corelot has changed."""
        return self.journal[unit].properties if unit in self.journal else {}

    def own(self, unit: Unit, names: Collection[str]) -> Properties:
        held = self.held(unit.name)
        found = unit.read(name for name in names if name not in held) | held
        return {name: found[name] for name in names}

    def check_free(self, unit: Unit) -> None:
        if unit.name in self.journal and not self.journal[unit.name].is_restored:
            return
        if holder := self._owner_file(unit.drop_ins).holder:
            raise InputError(
                f"the agent of {holder} has changed {unit.name}; run `corelot down` with that "
                f"CORELOT_HOME. If its state is lost, remove {unit.drop_ins}, reload systemd and "
                "restart the unit"
            )

    def set(self, unit: Unit, wanted: Properties, *, again: bool = False) -> bool:
        """Tell whether anything differed. `again` has systemd write the cgroup in any case."""
        self.check_free(unit)
        held = self.held(unit.name)
        actual = unit.read({*wanted, *held})
        stale = {name: value for name, value in wanted.items() if again or actual[name] != value}
        if not stale:
            return False
        new = {name: actual[name] for name in stale if name not in held}
        self._keep(unit, original := _also(self._original(unit), new))
        _write_our_drop_in(unit, original, actual | wanted)
        unit.write(stale)
        return True

    def restore(self, unit: Unit, names: Iterable[str]) -> bool:
        """Put back those of these properties that corelot has changed. Tell if there were any."""
        held = self.held(unit.name)
        if not (own := {name: held[name] for name in names if name in held}):
            return False
        original = self.journal[unit.name]
        rest = _without(original, own)
        if unit.exists:
            _restore_properties(unit, own)
        # systemd answers this only once it has worked off its queue of changes to cgroups.
        actual = unit.read(held)
        _write_our_drop_in(unit, rest, actual)
        _restore_files(original, own)
        self._keep(unit, rest)
        return True

    def accept_change(self, unit: Unit, name: str, value: int) -> None:
        """If someone has set a property to this value since corelot set it, that is its own now."""
        if name not in self.held(unit.name) or unit.read([name])[name] != value:
            return
        original = self.journal[unit.name]
        rest, path = (
            _without(original, [name]),
            Path(original.folder, unit_properties.file_of(name)),
        )
        # With --runtime their file has replaced ours. Otherwise ours is still there.
        listed = pseudofs.read_or_empty(str(path)).rpartition("=")[2]
        if CpuSet.parse(",".join(listed.split())).mask != value:
            _restore_files(original, [name])
        _write_our_drop_in(unit, rest, unit.read(rest.properties))
        self._keep(unit, rest)

    def has_changed_threads(self, unit: str) -> bool:
        known = self.journal.get(unit)
        return bool(known and (known.priorities or known.widened))

    def impose(self, unit: Unit, cgroup: str, attribute: str) -> None:
        """Give its threads the value that reclaimed work has."""

        def keep(own: OwnValues) -> None:
            self.check_free(unit)
            original = self._original(unit)
            self._keep(unit, replace(original, priorities=original.priorities | {attribute: own}))

        known = self.journal[unit.name].priorities if unit.name in self.journal else {}
        ATTRIBUTES[attribute].impose(cgroup, known.get(attribute, OwnValues()), keep)

    def restore_priorities(self, unit: Unit, cgroup: str) -> None:
        if (original := self.journal.get(unit.name)) and original.priorities:
            for attribute, own in original.priorities.items():
                ATTRIBUTES[attribute].restore(cgroup, own)
            self._keep(unit, replace(original, priorities={}))

    def record_widened(self, unit: Unit) -> None:
        self.check_free(unit)
        self._keep(unit, replace(self._original(unit), widened=True))

    def restore_affinity(self, unit: Unit, inherited: CpuSet) -> None:
        if (original := self.journal.get(unit.name)) and original.widened:
            inherited_affinity.give_back(unit.cgroup, inherited)
            self._keep(unit, replace(original, widened=False))

    def forget_restored(self) -> None:
        self.journal.record(dict.fromkeys(self.restored))

    def _original(self, unit: Unit) -> OriginalUnit:
        known = self.journal.get(unit.name)
        return known if known and not known.is_restored else OriginalUnit(unit.drop_ins)

    def _owner_file(self, folder: str) -> OwnerFile:
        return OwnerFile(f"{folder}/{_OWNER_FILE}", self._home)

    def _keep(self, unit: Unit, original: OriginalUnit) -> None:
        if original.is_restored:
            self._owner_file(original.folder).drop()
            with suppress(OSError):  # Others have files in it.
                os.rmdir(original.folder)
        self.journal.record({unit.name: original})
        if not original.is_restored and unit.exists:
            self._owner_file(original.folder).take()


def has_owner_file(unit: Unit) -> bool:
    """Tell whether any agent has changed it."""
    return os.path.exists(f"{unit.drop_ins}/{_OWNER_FILE}")


def all_of(name: str) -> int:
    """Return the mask of every CPU, or of every memory node."""
    return CpuSet.parse(pseudofs.read_or_empty(_EVERYTHING[name]) or "0").mask


def _also(original: OriginalUnit, found: Properties) -> OriginalUnit:
    paths = (Path(original.folder, unit_properties.file_of(name)) for name in found)
    files = {path.name: path.read_text() for path in paths if path.exists()}
    return replace(original, properties=original.properties | found, files=original.files | files)


def _without(original: OriginalUnit, names: Collection[str]) -> OriginalUnit:
    files = set(map(unit_properties.file_of, names))
    return replace(
        original,
        properties={name: n for name, n in original.properties.items() if name not in names},
        files={file: text for file, text in original.files.items() if file not in files},
    )


def _write_our_drop_in(unit: Unit, original: OriginalUnit, values: Properties) -> None:
    """On a reload the unit's own files could outrank what systemd writes for us."""
    path = Path(original.folder, _OUR_DROP_IN)
    if any(unit_properties.is_set(*each) for each in original.properties.items()):
        with suppress(FileNotFoundError):  # A transient unit takes its folder with it.
            held = {name: values[name] for name in original.properties}
            path.write_text(unit_properties.drop_in(unit.section, held))
    else:
        path.unlink(missing_ok=True)


def _restore_properties(unit: Unit, own: Properties) -> None:
    # The kernel refuses to empty the cpuset of a cgroup with processes, so widen it first.
    if emptied := [name for name in _EVERYTHING if own.get(name) == 0]:
        unit.write({name: all_of(name) for name in emptied})
    unit.write(own)


def _restore_files(original: OriginalUnit, names: Iterable[str]) -> None:
    for file in map(unit_properties.file_of, names):
        path = Path(original.folder, file)
        if file not in original.files:
            path.unlink(missing_ok=True)
        elif path.exists():
            path.write_text(original.files[file])
