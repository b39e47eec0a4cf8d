"""A script stands in for a libvirt that knows a rate. KVM is real, where there is one."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.needs import REPOSITORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def tsc(monkeypatch, tmp_path):
    from corelot.host.linux import tsc

    monkeypatch.setenv("PATH", str(tmp_path))
    tsc.discover.cache_clear()
    yield tsc
    tsc.discover.cache_clear()


@pytest.fixture
def without_kvm(tsc, monkeypatch, tmp_path):
    monkeypatch.setattr(tsc, "_KVM", str(tmp_path / "kvm"))
    monkeypatch.setattr(tsc, "_first_cpu", lambda: "flags : constant_tsc nonstop_tsc")


def check(cli, *files):
    checks = json.loads(cli("doctor", *files, "--json").out)["checks"]
    return next(each for each in checks if each["name"] == "TSC")


@pytest.fixture
def virsh(without_kvm, tmp_path):
    script = tmp_path / "virsh"
    script.write_text(
        f"#!/bin/sh\nexec /bin/cat {REPOSITORY}/tests/formats/topology/capabilities.xml"
    )
    script.chmod(0o755)


@pytest.mark.usefixtures("virsh")
def test_libvirt_is_asked_when_kvm_cannot_be_and_a_snapshot_keeps_the_answer(cli):
    assert "TSC: 2400.001 MHz, scalable, by libvirt" in cli("topology", "--save", "host.tgz").out
    saved = json.loads(cli("topology", "host.tgz", "--json").out)
    assert saved["tsc"] == {"hz": 2_400_001_000, "scalable": True}


@pytest.mark.usefixtures("virsh")
def test_doctor_shows_a_configured_rate_and_doubts_a_wrong_one(cli):
    assert check(cli, {"agent": {"tsc": {"hz": "2.4GHz"}}})["ok"]
    wrong = check(cli, {"agent": {"tsc": {"hz": "3GHz"}}})
    assert not wrong["ok"]
    assert "3000 MHz, not scalable, by the agent's settings, but libvirt says" in wrong["found"]


@pytest.mark.usefixtures("without_kvm")
def test_unknown_stays_unknown(cli):
    assert json.loads(cli("topology", "--json").out)["tsc"] is None
    assert "virsh is not installed" in check(cli)["found"]


def test_kvm_gives_the_rate_that_the_counter_runs_at(tsc):
    """In a virtual machine, the kernel's BogoMIPS is twice the MHz of the TSC."""
    cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    if not os.access("/dev/kvm", os.W_OK) or "nonstop_tsc" not in cpu:
        pytest.skip("needs /dev/kvm and an invariant TSC")
    bogomips = float(cpu.partition("bogomips")[2].split()[1])
    found = tsc.discover()
    assert found.source == "KVM"
    assert found.tsc.hz == pytest.approx(bogomips * 500_000, rel=0.001)
