"""The applier, on folders that stand in for sysfs. tests/lab has it against the kernel."""

import errno
import tarfile
from pathlib import Path

import pytest

from corelot.allocate.power.plan import NO_PLAN
from corelot.formats.report.topology import topology_document
from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from corelot.host.linux.power.applier import PowerApplier
from corelot.host.linux.power.energy import EnergyMeter
from corelot.host.linux.power.files import EPP, GOVERNOR, MAX, MIN, PowerFiles
from corelot.host.undo_journal import UndoJournal
from corelot.model.errors import CorelotError
from tests.formats.topology.made_up import CPU, sysfs, write_folder
from tests.support.needs import shared
from tests.support.power import plan_of, powered

POLICY = {
    "cpuinfo_min_freq": 800_000,
    "cpuinfo_max_freq": 3_000_000,
    "scaling_available_governors": "performance powersave",
    "energy_performance_available_preferences": "default performance balance_power power",
    GOVERNOR: "performance",
    EPP: "performance",
    MIN: 800_000,
    MAX: 3_000_000,
}
FIRST = "cpu0/cpufreq"


class Kernel(PowerFiles):
    """It refuses and clamps as drivers do, and notes what it is sent."""

    def __init__(self, root):
        super().__init__(str(root / CPU))
        self.sent, self.ceiling, self.locked = [], 3_000_000, False

    def write(self, folder, file, value):
        self.sent.append((file, value))
        if self.locked:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        if file == EPP and value != "performance" == self.read(folder, GOVERNOR):
            raise OSError(errno.EBUSY, "Device or resource busy")
        super().write(folder, file, str(min(int(value), self.ceiling)) if file == MAX else value)
        assert self.number(folder, MIN) <= self.number(folder, MAX)


def contents(root):
    found = (path for path in Path(root).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_text().strip() for path in found}


@pytest.fixture
def root(tmp_path):
    policies = {f"{CPU}/cpu{n}/cpufreq/{f}": text for n in range(8) for f, text in POLICY.items()}
    return write_folder(tmp_path, sysfs() | policies)


@pytest.fixture
def kernel(root):
    return Kernel(root)


@pytest.fixture
def stored():
    return {}


def restore(applier):
    applier.restore()
    return list(applier.journal)


def journal_in(stored):
    return UndoJournal(stored.get("originals", {}), lambda kept: stored.update(originals=kept))


@pytest.fixture
def applier(kernel, stored):
    return PowerApplier(kernel, journal_in(stored))


@pytest.fixture
def on_cpu_0(root):
    machine = read_machine(str(root))
    return lambda **keys: plan_of(
        powered(machine, {"name": "p", **keys}, reserved="0", reserve="p")
    )


def test_the_governor_goes_first_and_a_second_run_writes_nothing(applier, kernel, on_cpu_0):
    plan = on_cpu_0(governor="powersave", epp="balance_power", min="1GHz", max="2GHz")
    applier.apply(plan)
    assert kernel.sent == [
        (GOVERNOR, "powersave"),
        (EPP, "balance_power"),
        (MIN, "1000000"),
        (MAX, "2000000"),
    ]
    applier.apply(plan)
    assert applier.check() == 0
    PowerApplier(kernel, UndoJournal(applier.journal, pytest.fail)).apply(plan)
    assert len(kernel.sent) == 4


def test_the_limits_never_cross(applier, kernel, on_cpu_0):
    for low, high in ((1000, 1200), (2500, 2800), (900, 1000)):
        applier.apply(on_cpu_0(min=str(low), max=str(high)))
    assert [file for file, _ in kernel.sent] == [MIN, MAX, MAX, MIN, MIN, MAX]


def test_a_new_applier_restores_from_what_was_stored(root, applier, kernel, stored, on_cpu_0):
    before = contents(root)
    applier.apply(on_cpu_0(epp="power", max="1GHz"))
    applier.apply(on_cpu_0(min="2GHz"))
    assert (kernel.read(FIRST, GOVERNOR), kernel.read(FIRST, MAX)) == ("performance", "3000000")
    successor = PowerApplier(kernel, journal_in(stored))
    successor.apply(NO_PLAN)
    assert (contents(root), stored["originals"]) == (before, {})


def test_nothing_is_written_unless_the_originals_are_stored(kernel, on_cpu_0):
    def refuse(_):
        raise CorelotError("the disk is full")

    with pytest.raises(CorelotError):
        PowerApplier(kernel, UndoJournal({}, refuse)).apply(on_cpu_0(max="1GHz"))
    assert kernel.sent == []


def test_a_clamped_limit_is_reported_and_not_written_again(applier, kernel, on_cpu_0):
    kernel.ceiling = 2_000_000
    applier.apply(on_cpu_0(max="2.5GHz"))
    assert (applier.check(), applier.check(), len(kernel.sent)) == (0, 0, 1)
    [report] = applier.clamps()
    assert "scaling_max_freq is held at 2000000 by the kernel, not 2500000" in report


def test_a_limit_that_a_clamp_hides_is_still_taken_back(applier, kernel, on_cpu_0):
    kernel.ceiling = 2_000_000
    applier.apply(on_cpu_0(max="2.5GHz"))
    applier.apply(on_cpu_0(max="2GHz"))
    assert kernel.sent == [(MAX, "2500000"), (MAX, "2000000")]


def test_drift_is_repaired(applier, kernel, on_cpu_0):
    applier.apply(on_cpu_0(max="2GHz"))
    kernel.write(FIRST, MAX, "900000")
    assert (applier.check(), kernel.read(FIRST, MAX), applier.clamps()) == (1, "2000000", [])


def test_a_program_that_keeps_rewriting_a_limit_is_reported_and_left_its_way(
    applier, kernel, on_cpu_0
):
    applier.apply(on_cpu_0(max="2GHz"))
    repairs = []
    for _ in range(6):
        kernel.write(FIRST, MAX, "900000")
        repairs.append(applier.check())
    assert repairs == [1, 1, 1, 1, 0, 0]
    assert f"keeps rewriting {FIRST}" in applier.failures()[0]
    assert (restore(applier), kernel.read(FIRST, MAX)) == ([], "3000000")


def test_a_refused_write_is_a_failure_and_no_loop(applier, kernel, on_cpu_0):
    applier.apply(on_cpu_0(max="2GHz"))
    kernel.locked = True
    applier.apply(NO_PLAN)
    applier.check()
    assert (len(kernel.sent), list(applier.journal)) == (2, [FIRST])
    assert "cannot be 3000000: Operation not permitted" in applier.failures()[0]
    kernel.locked = False
    assert (restore(applier), applier.failures(), kernel.read(FIRST, MAX)) == ([], [], "3000000")


def test_a_missing_file_is_not_created(root, applier, on_cpu_0):
    (root / CPU / FIRST / MAX).unlink()
    before = contents(root)
    applier.apply(on_cpu_0(max="2GHz"))
    assert contents(root) == before


@pytest.mark.parametrize(
    ("machine", "cpu", "off", "dies"),
    [("intel-hybrid", 9, [2, 3, 4], ["00"]), ("xeon-2s-snc-memnodes", 9, [3], ["00", "01"])],
)
def test_idle_states_and_uncore_on_copies_of_real_machines(tmp_path, machine, cpu, off, dies):
    wanted = ("/cpuidle/", "/intel_uncore_frequency/")
    archive = shared(f"machines/{machine}.tar.gz")
    with tarfile.open(archive) as packed:
        members = [
            each
            for each in packed
            if f"/cpu{cpu}{wanted[0]}" in each.name or wanted[1] in each.name
        ]
        packed.extractall(tmp_path, members, filter="data")
    profile = {"name": "p", "max_idle_latency": "10us", "idle_states": {"C1E": False}}
    uncore = {"min": "1.55GHz", "max": "2GHz"}
    node_state = powered(
        read_machine(str(archive)), profile, reserved=str(cpu), reserve="p", uncore=uncore
    )
    before = contents(tmp_path / CPU)
    applier = PowerApplier(PowerFiles(str(tmp_path / CPU)), UndoJournal())

    applier.apply(plan_of(node_state))
    changed = dict(contents(tmp_path / CPU).items() - before.items())
    named = off[0] - 1  # C1E is the last state within the latency.
    assert changed == {
        **{f"cpu{cpu}/cpuidle/state{n}/disable": "1" for n in (named, *off)},
        **{f"intel_uncore_frequency/package_{n}_die_00/min_freq_khz": "1500000" for n in dies},
        **{f"intel_uncore_frequency/package_{n}_die_00/max_freq_khz": "2000000" for n in dies},
    }
    assert (applier.check(), restore(applier)) == (0, [])
    assert contents(tmp_path / CPU) == before


def test_a_snapshot_keeps_what_can_be_set(root, tmp_path):
    idle = {"name": "C6", "latency": 133, "disable": 0}
    uncore = {"initial_min_freq_khz": 800_000, "initial_max_freq_khz": 2_400_000}
    write_folder(root / CPU / "cpu0/cpuidle/state0", idle)
    write_folder(root / CPU / "intel_uncore_frequency/package_01_die_00", uncore)
    write_folder(root / CPU, {f"cpu{n}/cpufreq/related_cpus": "2 6 9" for n in (2, 6)})
    save_snapshot(root, tmp_path / "saved")
    found = topology_document(read_machine(str(tmp_path / "saved")))["power"]
    assert found.pop("cpufreq")[0]["governors"] == ["performance", "powersave"]
    assert found == {
        "shared_policies": ["2,6"],
        "idle_states": {"C6": 133},
        "uncore": [{"package": 1, "die": 0, "mhz": [800, 2400]}],
    }


def test_each_energy_counter_wraps_at_its_own_range(tmp_path):
    ranges = {"0": 1000, "0:0": 5000, "1": "unreadable"}
    write_folder(tmp_path, {f"intel-rapl:{z}/max_energy_range_uj": n for z, n in ranges.items()})
    meter = EnergyMeter(str(tmp_path))
    for reading in (990, 10, 15):
        write_folder(tmp_path, {f"intel-rapl:{zone}/energy_uj": reading for zone in ranges})
        meter.sample()
    assert {key: zone.microjoules for key, zone in meter.zones.items()} == {
        "0": 25,
        "0:0": 4025,
        "1": 5,
    }


def test_a_limit_that_was_only_clamped_is_not_made_to_last(applier, kernel, on_cpu_0):
    plan = on_cpu_0(max="1GHz")
    kernel.ceiling = 2_000_000
    kernel.write(FIRST, MAX, "3000000")
    applier.apply(plan)
    kernel.ceiling = 3_000_000
    assert (restore(applier), kernel.read(FIRST, MAX)) == ([], "3000000")


def test_a_limit_of_the_operators_comes_back(applier, kernel, on_cpu_0):
    kernel.write(FIRST, MAX, "2000000")
    applier.apply(on_cpu_0(max="1GHz"))
    assert (restore(applier), kernel.read(FIRST, MAX)) == ([], "2000000")


def test_a_driver_that_refuses_the_default_preference_stays_healthy(root, stored, on_cpu_0):
    class OlderAmd(Kernel):
        def write(self, folder, file, value):
            if value == "default":
                raise OSError(errno.EINVAL, "Invalid argument")
            super().write(folder, file, value)

    applier = PowerApplier(kernel := OlderAmd(root), journal_in(stored))
    applier.apply(on_cpu_0(governor="powersave"))
    assert (kernel.read(FIRST, EPP), applier.failures(), applier.check()) == (
        "balance_performance",
        [],
        0,
    )


def test_an_unreadable_file_is_reported_and_drops_no_other(root, applier, kernel, on_cpu_0):
    plan = on_cpu_0(epp="power", max="1GHz")
    (root / CPU / FIRST / EPP).unlink()
    applier.apply(plan)
    assert kernel.read(FIRST, MAX) == "1000000"
    assert applier.failures() == [f"the profile p: {EPP} cannot be read, so it is not set"]


def test_a_global_floor_is_lifted_for_a_profile_and_kept_for_other_cpus(
    root, applier, kernel, on_cpu_0
):
    write_folder(
        root, {f"{CPU}/intel_pstate/{f}": n for f, n in (("min_perf_pct", 100), ("no_turbo", 1))}
    )
    kernel.write = lambda *arguments: PowerFiles.write(kernel, *arguments)
    before = contents(root)
    applier.apply(on_cpu_0(max="1GHz"))
    assert kernel.read("intel_pstate", "min_perf_pct") == "0"
    assert [kernel.read(f"cpu{n}/cpufreq", MIN) for n in (0, 1)] == ["800000", "3000000"]
    assert "turbo is off" in applier.clamps()[-1]
    assert (restore(applier), contents(root)) == ([], before)


@pytest.mark.parametrize("has_package", [True, False])
def test_each_uncore_cluster_is_set_within_its_range_and_restored(root, stored, has_package):
    def cluster(name, high, **ids):
        limits = {"min_freq_khz": 800_000, "max_freq_khz": high}
        files = {**limits, **{f"initial_{f}": khz for f, khz in limits.items()}, **ids}
        return {f"{CPU}/intel_uncore_frequency/{name}/{f}": text for f, text in files.items()}

    files = cluster("uncore00", 2_500_000, package_id=0, domain_id=0)
    files |= cluster("uncore01", 1_800_000, package_id=0, domain_id=0)
    write_folder(root, files | (cluster("package_00_die_00", 2_500_000) if has_package else {}))
    before, sysfs_files = contents(root), PowerFiles(str(root / CPU))
    applier = PowerApplier(sysfs_files, journal_in(stored))
    applier.apply(plan_of(powered(read_machine(str(root)), uncore={"max": "2GHz"})))
    folders = "intel_uncore_frequency/uncore00", "intel_uncore_frequency/uncore01"
    assert [sysfs_files.number(each, "max_freq_khz") for each in folders] == [2_000_000, 1_800_000]
    assert (restore(applier), contents(root)) == ([], before)


def test_fixed_steps_never_round_a_cap_up():
    machine = read_machine(str(shared("machines/epyc-7451.tar.gz")))
    profile = {"name": "p", "min": "1825MHz", "max": "2025MHz"}
    [(_, _, clock)] = plan_of(powered(machine, profile, reserved="0", reserve="p")).parts[0].clocks
    assert (clock.min, clock.max) == (1_800_000, 1_800_000)


def test_a_missing_min_keeps_the_drivers_floor(root):
    write_folder(root, {f"{CPU}/{FIRST}/amd_pstate_lowest_nonlinear_freq": 1_500_000})
    for high, low in (("2GHz", 1_500_000), ("1GHz", 1_000_000)):
        state = powered(
            read_machine(str(root)), {"name": "p", "max": high}, reserved="0", reserve="p"
        )
        assert plan_of(state).parts[0].clocks[0][2].min == low


def test_profiles_that_meet_in_a_clock_domain_are_warned_of(root):
    write_folder(
        root, {f"{CPU}/cpu{n}/cpufreq/freqdomain_cpus": "0 1 2 3 4 5 6 7" for n in range(8)}
    )
    write_folder(root, {f"{CPU}/{FIRST}/scaling_available_frequencies": "3000000 2000000 800000"})
    machine = read_machine(str(root))
    profiles = {"name": "p", "max": "1GHz"}, {"name": "q", "max": "2GHz"}
    state = powered(machine, *profiles, reserved=str(machine.cores[0]), reserve="p", share="q")
    assert any("share a clock" in each for each in plan_of(state).warnings)
