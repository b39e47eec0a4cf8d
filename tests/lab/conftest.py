"""A test with a `guest` parameter runs in that guest, and never on this machine."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest

from corelot import __path__ as package_path
from tests.lab.driver import fresh_home
from tests.lab.machine import BUSYBOX, Machine, this_guest
from tests.lab.relay import Receiver, Sender
from tests.support.live import eventually
from tests.support.needs import need


def pytest_configure(config):
    config.pluginmanager.register(Sender(config) if this_guest() else Receiver())


@pytest.fixture(scope="session")
def _reachable_python():
    python = sys.prefix, sys.base_prefix, os.environ["PYTHONPYCACHEPREFIX"]
    Machine().let_all_reach(*python, *package_path)


@pytest.fixture
def machine(guest, _reachable_python):
    kind, _, linux = guest.partition("-")
    assert (kind, os.uname().release.startswith(linux)) == (this_guest(), True)
    with Machine() as machine:
        yield machine


@pytest.fixture
def load_driver(machine):
    modules = os.environ["GUEST_MODULES"]
    need(modules, "needs the dummy cpufreq driver; run tests/lab/install.sh")

    def load(*parameters, module="fakefreq"):
        subprocess.run([BUSYBOX, "insmod", f"{modules}/{module}.ko", *parameters], check=True)
        machine.callback(subprocess.run, [BUSYBOX, "rmmod", module], check=True)

    return load


@pytest.fixture
def as_user():
    """Tests override this to run corelot as an ordinary user."""
    return False


@pytest.fixture
def fresh(machine, as_user):
    """A home in which no agent has run."""
    with fresh_home(as_user=as_user) as driver:
        yield driver


@pytest.fixture(scope="module")
def _shared_homes():
    with ExitStack() as homes:
        yield cache(lambda as_user: homes.enter_context(fresh_home(as_user=as_user)))


@pytest.fixture
def corelot(machine, as_user, _shared_homes):
    """An agent with no workloads. The tests of a module share it, since starting one is slow."""
    driver = _shared_homes(as_user)
    driver.start_agent()
    yield driver
    try:
        eventually(lambda: driver.start_agent()["problems"], lambda problems: not problems)
    finally:
        driver.stop_all()
