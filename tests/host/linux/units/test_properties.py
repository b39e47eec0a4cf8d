"""What a unit is to be given, and what is read from its surroundings."""

import os
import time

import pytest

from corelot.host.enforcer import NOBODY, ResourceSpec
from corelot.host.linux.systemd import daemon_reload
from corelot.host.linux.systemd.manager import INFINITY
from corelot.host.linux.units import inherited_affinity, slices as unit_slices
from corelot.host.linux.units.priorities import ATTRIBUTES, OOM_SCORE, OwnValues
from corelot.host.linux.units.properties import (
    MEMORY,
    MEMORY_LOW,
    NODES,
    QUOTA,
    SWAP,
    WEIGHT,
    is_pause,
    properties_for,
)
from corelot.model.workload import Limits
from tests.support.machines import cpus

UNSET = {NODES: 0, WEIGHT: INFINITY, QUOTA: INFINITY, MEMORY: INFINITY, MEMORY_LOW: 0}


@pytest.mark.parametrize(
    ("keys", "own", "throttle", "expected"),
    [
        ({"millicores": 100}, {}, None, {WEIGHT: None}),
        ({"millicores": 2000}, {WEIGHT: 500}, None, {WEIGHT: None}),
        ({"millicores": 500}, {WEIGHT: 20}, None, {WEIGHT: 50}),
        ({"idle": True}, {WEIGHT: 500}, None, {WEIGHT: 0, QUOTA: None}),
        ({"exclusive": True}, {QUOTA: 500_000}, None, {QUOTA: INFINITY}),
        ({"idle": True}, {QUOTA: 500_000}, 80, {QUOTA: 500_000}),
        ({"idle": True, "limits": Limits(millicores=900)}, {}, 80, {QUOTA: 800_000}),
        ({"idle": True, "paused": True}, {}, 80, {QUOTA: 10_000}),
        ({"protected_memory": 4096}, {}, None, {MEMORY_LOW: 4096}),
        ({"protected_memory": 4096}, {MEMORY_LOW: 8192}, None, {}),
        ({"demoted": True}, {}, None, {WEIGHT: 0}),
        ({"limits": Limits(memory=4096)}, {}, None, {MEMORY: 4096, SWAP: 0}),
        ({}, {NODES: 0b10}, None, {NODES: 0b10, SWAP: None}),
    ],
)
def test_a_unit_keeps_what_is_its_own_unless_its_class_says_otherwise(
    keys, own, throttle, expected
):
    wanted = ResourceSpec(process=NOBODY, cpus=cpus("0"), numa_nodes=cpus("0-1"), **keys)
    found = properties_for(wanted, UNSET | own, default_weight=100, throttle=throttle, version=252)
    assert {name: found.get(name) for name in expected} == expected


def test_the_least_quota_that_feedback_gives_is_no_pause():
    quotas = "1000 100000", "2000 100000", "max 100000", ""
    assert list(map(is_pause, quotas)) == [True, False, False, False]


def test_processes_get_their_own_values_back_and_later_ones_the_usual():
    scores = ATTRIBUTES[OOM_SCORE]
    own = OwnValues().including({"db": {1: -900, 2: 0, 3: 0, 4: 1000}}, scores)
    own = own.including({"db": {1: 1000, 4: 1000, 5: 1000, 6: 200}}, scores)
    assert [own.of("db", pid, 1000) for pid in (1, 4, 5, 6, 7)] == [-900, 1000, 0, 200, 0]
    assert own.of("never seen", 8, 1000) == 1000


def test_systemds_affinity_adds_up_over_its_files(tmp_path):
    texts = "CPUAffinity=9\n#CPUAffinity=8", "CPUAffinity=\n CPUAffinity = 0 2-3,5", "CPUAffinity=x"
    files = [tmp_path / str(n) for n in range(4)]
    for file, text in zip(files, (*texts, "CPUAffinity=7"), strict=True):
        file.write_text(f"[Manager]\n{text}\n")
    assert str(inherited_affinity.configured(map(str, files))) == "0,2-3,5,7"


@pytest.mark.parametrize(
    ("file", "is_edit"),
    [
        ("system/db.service.d/override.conf", True),
        ("system/new.service", True),
        ("elsewhere/linked.service", True),
        ("elsewhere/web.container", True),
        ("system.control/db.service.d/50-CPUWeight.conf", False),
        ("transient/run.scope", False),
    ],
)
def test_an_edit_is_whatever_a_reload_would_make_live(tmp_path, file, is_edit):
    (path := tmp_path / file).parent.mkdir(parents=True)
    for name in ("system", "generator", "elsewhere"):
        (tmp_path / name).mkdir(exist_ok=True)
    (tmp_path / "system/linked.service").symlink_to(tmp_path / "elsewhere/linked.service")
    (last := tmp_path / "generator/web.service").write_text(
        f"[Unit]\nSourcePath={tmp_path}/elsewhere/web.container\n"
    )
    loaded = last.stat().st_ctime_ns + 1
    folders = [str(tmp_path / n) for n in ("system.control", "transient", "system", "generator")]
    assert not daemon_reload.changed_since(daemon_reload.read_on_reload(folders), loaded)
    while not path.exists() or path.stat().st_ctime_ns < loaded:
        time.sleep(0.005)
        path.touch()
        os.utime(path, (0, 0))
    assert daemon_reload.changed_since(daemon_reload.read_on_reload(folders), loaded) == is_edit


def make_cgroups(top, *paths):
    for path in paths:
        (top / path).mkdir(parents=True)
        (top / path / "cgroup.procs").write_text("1")
        for folder in (top / path / "x").relative_to(top).parents:
            (top / folder / "cgroup.events").write_text("populated 1")
    return [str(top / path) for path in paths]


def test_a_slice_is_idle_only_while_nothing_else_runs_in_it(tmp_path):
    a, b = make_cgroups(tmp_path, "j.slice/j-x.slice/a.service", "j.slice/b.service")
    (tmp_path / "j.slice/stopped.service").mkdir()
    assert unit_slices.highest_reclaimed(a, {a, b}) == f"{tmp_path}/j.slice"
    assert unit_slices.highest_reclaimed(a, {a}) == f"{tmp_path}/j.slice/j-x.slice"
    assert unit_slices.highest_reclaimed(b, {b}) == b


def test_only_the_waiting_of_ordinary_work_in_other_slices_counts(tmp_path):
    names = "system.slice/job", "system.slice/db", "user.slice/login", "user.slice/job", "batch"
    job, _, login, other_job, batch = groups = make_cgroups(tmp_path, *names)
    (tmp_path / batch / "cpu.idle").write_text("1")
    competitors = unit_slices.Competitors(str(tmp_path))
    for total in (0, 1000):
        for group in (*groups, "user.slice"):
            (tmp_path / group / "cpu.pressure").write_text(f"some avg10=0.00 total={total}\nfull")
        reading = competitors.read(job, job, {job, other_job})
    assert list(reading.others) == [login]
