import os
import tarfile

import pytest

from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from corelot.model.errors import InputError
from tests.formats.topology.made_up import CPU, sysfs, write_folder


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "root", sysfs())


def test_keeps_power_files_and_leaves_out_the_rest(root, tmp_path):
    power = [f"{CPU}/cpu0/cpufreq/scaling_governor", f"{CPU}/cpu0/cpuidle/state1/latency"]
    private = [f"{CPU}/cpu0/topology/ppin", "proc/cmdline", "etc/hostname"]
    save_snapshot(write_folder(root, dict.fromkeys(power + private, 1)), tmp_path / "saved")
    with tarfile.open(tmp_path / "saved", "r:gz") as archive:
        assert set(archive.getnames()) == {*sysfs(), *power}
    assert read_machine(str(tmp_path / "saved")) == read_machine(str(root))


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_behind(root, tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "saved").write_text("old")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(InputError, match=r"saved: cannot write it \(No space left"):
        save_snapshot(root, tmp_path / "saved")
    assert (tmp_path / "saved").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["root", "saved"]


def test_writes_through_a_link(root, tmp_path):
    (tmp_path / "link").symlink_to("saved")
    save_snapshot(root, tmp_path / "link")
    assert tarfile.is_tarfile(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "message"),
    [("root", "not a regular file"), ("pipe", "not a regular file"), ("no/saved", "cannot write")],
)
def test_a_bad_destination_is_refused(root, tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        save_snapshot(root, tmp_path / name)


def test_a_folder_that_is_no_machine_saves_nothing(tmp_path):
    with pytest.raises(InputError, match=f"there is no {CPU}"):
        save_snapshot(tmp_path, tmp_path / "saved")
    assert os.listdir(tmp_path) == []
