"""The files through which agents tell each other of dedicated CPUs."""

import fcntl
import os

import pytest

from corelot.host.enforcer import CpuClaim, ProcessId
from corelot.host.linux import cpu_claims, procfs
from corelot.host.linux.cpu_claims import CpuClaimFiles
from tests.support.machines import cpus
from tests.support.needs import need

NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CORELOT_CLAIMS", str(tmp_path))
    return tmp_path


@pytest.fixture
def as_root():
    need(os.geteuid() == 0, "needs root")


def post(name, on, *, alive=True):
    process = procfs.identify(os.getpid())
    holder = process if alive else ProcessId(process.pid, process.started + 1)
    CpuClaimFiles(name).post([CpuClaim(cpus(on), (holder,))])


def test_files_of_dead_agents_hide_nothing_and_are_removed(folder):
    post("a", "2", alive=False)
    [dead] = folder.iterdir()
    for number in range(1000):
        (folder / f"a{number}.corelot-claims").write_text(dead.read_text())
    post("z", "1")
    assert CpuClaimFiles("b").others() == cpus("1")
    assert [each.name[0] for each in folder.iterdir()] == ["z"]


def test_an_agent_takes_over_the_file_that_an_earlier_version_left(folder):
    post("a", "1")
    next(folder.iterdir()).rename(folder / "a.corelot-claims")
    assert not CpuClaimFiles("a").others()
    post("a", "2")
    assert CpuClaimFiles("b").others() == cpus("2")
    CpuClaimFiles("a").post([])
    assert not os.listdir(folder)


def test_root_heeds_no_other_user_and_removes_only_their_dead_files(folder, as_root):
    post("living", "1")
    post("dead", "2", alive=False)
    for each in folder.iterdir():
        os.chown(each, NOBODY, NOBODY)
    assert not CpuClaimFiles("root").others()
    assert [each.name[:6] for each in folder.iterdir()] == ["living"]


@pytest.mark.parametrize("kind", ["folder", "copy"])
def test_another_user_cannot_take_the_name_of_roots_file(folder, as_root, kind):
    post("root", "1")
    [posted] = folder.iterdir()
    text = posted.read_text()
    posted.unlink()
    for taken in posted, folder / "root.corelot-claims":
        taken.mkdir() if kind == "folder" else taken.write_text(text)
        os.chown(taken, NOBODY, NOBODY)
    post("root", "1")
    assert CpuClaimFiles("other").others() == cpus("1")


def test_root_waits_for_roots_lock_alone(folder, as_root, monkeypatch, request):
    pauses = []
    monkeypatch.setattr(cpu_claims.time, "sleep", pauses.append)
    (folder / "dead.corelot-lock").touch()
    (theirs := folder / "theirs.corelot-lock").touch()
    os.chown(theirs, NOBODY, NOBODY)
    for path in folder, theirs:
        descriptor = os.open(path, os.O_RDONLY)
        request.addfinalizer(lambda descriptor=descriptor: os.close(descriptor))
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    with CpuClaimFiles("a").locked():
        assert not pauses
        with CpuClaimFiles("b").locked():
            assert pauses
    assert os.listdir(folder) == [theirs.name]
