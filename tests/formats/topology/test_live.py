"""This machine, against what the kernel and other programs say of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from corelot.formats.topology.sysfs.topology import read_live
from corelot.model.cpuset import CpuSet
from tests.formats.topology.made_up import assert_consistent, read
from tests.support.needs import need


@pytest.fixture
def live():
    need(os.path.isdir("/sys/devices/system/cpu"), "needs Linux's sysfs")
    return read_live()


def test_has_every_cpu_that_we_may_run_on(live):
    assert CpuSet.of(os.sched_getaffinity(0)) <= live.cpus
    assert_consistent(live)


@pytest.mark.parametrize("root", ["/", "/sys", "/sys/"])
def test_the_root_and_sys_name_this_machine(live, root):
    assert read_machine(root) == live


@pytest.mark.parametrize(
    "command", ["lscpu -p", "lscpu -p --all", "lstopo-no-graphics --disallowed --of xml"]
)
def test_other_programs_agree(live, command, tmp_path):
    words = command.split()
    need(shutil.which(words[0]), f"needs {words[0]}")
    theirs = read(tmp_path, subprocess.run(words, capture_output=True, check=True).stdout)
    assert (theirs.cpus, theirs.cores, theirs.llcs) == (live.cpus, live.cores, live.llcs)


def test_a_snapshot_reads_back_equal(live, tmp_path):
    save_snapshot(Path("/"), tmp_path / "here.tar.gz")
    assert read_machine(str(tmp_path / "here.tar.gz")) == live


def test_importing_the_readers_loads_neither_tar_nor_xml():
    program = (
        "import sys, corelot.formats.topology.load, corelot.formats.topology.sysfs.snapshot\n"
        "print({'tarfile', 'xml', 'gzip'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
