"""On trees captured from Intel machines, and one made up for AMD. No hardware is tried."""

import errno
import os
import shutil
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from corelot.agent.features.resctrl import ResctrlFeature
from corelot.host.linux import pseudofs, resctrl
from tests.support.clusters import workload
from tests.support.machines import dedicated, even, request
from tests.support.needs import shared
from tests.support.simulation import Simulation

AMD = {
    "schemata": "    MB:0=2048;2=2048\n    L3:0=ffff;2=ffff\n",
    "tasks": "",
    "info/MB/delay_linear": "0",
    "info/MB/min_bandwidth": "0",
    "info/MB/bandwidth_gran": "1",
    "info/L3/min_cbm_bits": "0",
    "mon_data/mon_L3_00/mbm_total_bytes": "Unavailable",
}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Make a /sys whose resctrl acts as the kernel's does in what corelot relies on."""
    mount, mkdir = tmp_path / "fs/resctrl", os.mkdir

    def make_group(folder):
        mkdir(folder)
        shutil.copy(mount / "schemata", folder)
        Path(folder, "tasks").touch()

    def write(file, text):
        assert text.endswith("\n")
        if not file.endswith("/tasks"):
            Path(file).write_text(text)
            return
        for tasks in (mount / "tasks", *mount.glob("*/tasks")):
            others = (line for line in tasks.read_text().splitlines(True) if line != text)
            tasks.write_text("".join(others) + text * (str(tasks) == file))

    def make(name):
        files = {
            f"../../devices/system/cpu/cpu{n}/cache/index3/id": f"{n // 2 * 2}" for n in range(4)
        }
        if name != "amd":
            with tarfile.open(shared("machines/resctrl-trees.tar.gz")) as archive:
                listed = (
                    each for each in archive if each.isfile() and each.name.startswith(f"{name}/")
                )
                files |= {
                    e.name.partition("/")[2]: archive.extractfile(e).read().decode() for e in listed
                }
        for path, text in (
            files | (AMD if name == "amd" else {}) | {"tasks": "11\n12\n21\n"}
        ).items():
            (file := Path(os.path.normpath(mount / path))).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        monkeypatch.setattr(
            resctrl,
            "os",
            Mock(
                wraps=os,
                path=os.path,
                W_OK=os.W_OK,
                O_RDONLY=0,
                O_DIRECTORY=0,
                mkdir=make_group,
                rmdir=shutil.rmtree,
            ),
        )
        monkeypatch.setattr(pseudofs, "write", write)
        return mount, resctrl.Resctrl(str(tmp_path))

    return make


def feature_on(files, monkeypatch):
    jobs = (workload(name, request("reclaimed")) for name in ("job", "other"))
    state = Simulation(even(2, 2, 1), workload("db", dedicated(2)), *jobs).state
    monkeypatch.setattr("corelot.host.linux.procfs.threads", lambda pid: [pid, pid + 1])
    controller = Mock(state=state)
    controller.enforcer.members = {"job.0": [11], "other.0": [21]}.get
    (feature := ResctrlFeature("home", files)).start(controller)
    feature.converge()
    return feature


@pytest.mark.parametrize(
    ("name", "schemata"),
    [
        ("resctrl.full", ["L3:0=fffff;1=fffff;2=7f;3=fffff", "MB:0=100;1=100;2=100;3=100"]),
        ("resctrl.nomb", ["L3:0=fffff;1=fffff;2=7f;3=fffff"]),
        ("resctrl.nomb.cdp", [f"L3{kind}:0=1ff;1=1ff;2=7;3=1ff" for kind in ("DATA", "CODE")]),
        ("amd", ["MB:0=2048;2=2048", "L3:0=ffff;2=1f"]),
    ],
)
def test_batch_gets_a_third_of_the_caches_that_services_use(tree, monkeypatch, name, schemata):
    mount, files = tree(name)
    others = {path: path.read_text() for path in mount.glob("**/schemata")}
    feature = feature_on(files, monkeypatch)
    assert (mount / "corelot-home/schemata").read_text().split() == schemata
    # Thread 22 is in someone else's group.
    assert (mount / "corelot-home/tasks").read_text().split() == ["11", "12", "21"]
    assert feature.restore() == []
    assert {path: path.read_text() for path in mount.glob("**/schemata")} == others


def test_only_the_guilty_job_loses_bandwidth_and_it_returns_to_the_others(tree, monkeypatch):
    mount, files = tree("resctrl.full")
    feature = feature_on(files, monkeypatch)
    assert feature.least_share == 0.1
    feature.throttle({"job.0": 0.33})
    feature.converge()
    assert "MB:0=30;1=30;2=30;3=30" in (mount / "corelot-home-throttled/schemata").read_text()
    assert (mount / "corelot-home-throttled/tasks").read_text().split() == ["11", "12"]
    feature.throttle({})
    feature.converge()
    assert not (mount / "corelot-home-throttled").exists()
    assert sorted((mount / "corelot-home/tasks").read_text().split()) == ["11", "12", "21"]


@pytest.mark.parametrize(
    ("name", "limit"), [("resctrl.full", 50), ("resctrl.nol3.mbps", 9540), ("amd", 80)]
)
def test_half_of_20_gb_a_second_in_each_vendors_unit(tree, name, limit):
    _, files = tree(name)
    assert set(files.bandwidth(0.5, {0: 20e9}).values()) == {limit}


@pytest.mark.parametrize(
    ("mode", "smt", "least"), [("max", "1", None), ("max", "0", 0.1), ("per-thread", "1", 0.1)]
)
def test_bandwidth_is_not_throttled_where_that_would_reach_a_sibling(tree, mode, smt, least):
    mount, files = tree("resctrl.full")
    (mount / "info/MB/thread_throttle_mode").write_text(mode)
    (folder := mount / "../../devices/system/cpu/smt").mkdir()
    (folder / "active").write_text(smt)
    assert files.least_bandwidth_share() == least


def test_without_a_free_closid_it_warns_and_offers_no_limit_on_bandwidth(tree, monkeypatch):
    _, files = tree("resctrl.full")
    resctrl.os.mkdir = Mock(side_effect=OSError(errno.ENOSPC, ""))
    feature, document = feature_on(files, monkeypatch), {"agent": {"warnings": []}}
    feature.add_to_status(document, None)
    assert "have taken every CLOSID" in document["agent"]["warnings"][0]
    assert feature.least_share is None
