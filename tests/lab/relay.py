"""Run tests in a guest, and report them here as if they had run here.

The same pytest collects the same tests on both sides. The guest prints each report as a line of
JSON, and the host hands those on in place of running anything.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.needs import need

_SCRIPTS = Path(__file__).parent / "guest"
_REPORT = "report: "
_SLOWED = {"CORELOT_TEST_PATIENCE": "90", "PYTEST_TIMEOUT": "600"}
_PASSED_ON = ("CI", "PYTHONPATH", *_SLOWED)
_IMPORT_CORELOT = """
import corelot.agent.daemon, corelot.agent.features.linux, corelot.cli.main
import corelot.cli.commands, importlib, jeepney.io.blocking, pkgutil
for module in pkgutil.iter_modules(corelot.cli.commands.__path__, "corelot.cli.commands."):
    importlib.import_module(module.name)
"""


class Sender:
    """The guest's side, as a plugin."""

    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        print(f"\n{_REPORT}{json.dumps(data)}", flush=True)


class Receiver:
    """The host's side, as a plugin. It boots each kind of guest once, and one at a time."""

    def __init__(self):
        self._boot = None

    def pytest_itemcollected(self, item):
        if _guest_of(item):
            item.add_marker("guest")
        if _guest_of(item) == "systemd":
            item.add_marker("guest_systemd")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items.sort(key=_guest_of)
        for item in filter(_guest_of, items):
            item.add_marker(pytest.mark.timeout(0))  # The guest keeps the time.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if not _guest_of(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        fetched = pytest.CallInfo.from_call(
            lambda: self._reports_of(item), "call", reraise=KeyboardInterrupt
        )
        failure = fetched.excinfo and [pytest.TestReport.from_item_and_call(item, fetched)]
        for report in failure or fetched.result:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        self._shut_down()

    def _reports_of(self, item):
        kind, config = _guest_of(item), item.config
        if not self._boot or self._boot.kind != kind:
            self._shut_down()
            need(_can_boot(kind), "needs QEMU and a kernel; run tests/lab/install.sh on Debian")
            tests = [each.nodeid for each in item.session.items if _guest_of(each) == kind]
            self._boot = _Boot(kind, tests, config.rootpath)
        return [
            config.hook.pytest_report_from_serializable(config=config, data=data)
            for data in self._boot.reports_of(item.nodeid)
        ]

    def _shut_down(self):
        if self._boot:
            self._boot.close()
            self._boot = None


class _Boot:
    def __init__(self, kind, tests, folder):
        self.kind = kind
        self._reports, self._finished, self._other_output = defaultdict(list), set(), []
        self._bytecode = tempfile.TemporaryDirectory(prefix="corelot-lab-")
        env = {**_SLOWED, **{name: os.environ[name] for name in _PASSED_ON if name in os.environ}}
        env |= {"PYTHONPYCACHEPREFIX": self._bytecode.name, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env["GUEST_MODULES"] = _find("fakefreq.sh", kind)
        env["GUEST_IRQBALANCE"] = _find("irqbalance.sh", kind)
        env["GUEST_RUNTIME"] = _find("runtime.sh", kind)
        env["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        run_tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
        run_tests += ["-p", "pytest_timeout", "--confcutdir", str(_SCRIPTS.parent), *tests]
        # Compiling is many times faster here than under emulation.
        for command in ([*run_tests, "--collect-only"], [sys.executable, "-c", _IMPORT_CORELOT]):
            subprocess.run(command, env=env, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        boot = "bash", _SCRIPTS / "boot.sh", kind.partition("-")[0]
        self._process = subprocess.Popen(
            [*boot, *map("=".join, env.items()), *run_tests],
            env=_variables_for(kind),
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )

    def reports_of(self, test):
        while test not in self._finished:
            line = self._process.stdout.readline()
            if not line:
                output = "".join(self._other_output[-60:])
                pytest.fail(f"the guest ended before this test did:\n{output}", pytrace=False)
            elif line.startswith(_REPORT):
                self._note(json.loads(line.removeprefix(_REPORT)))
            elif line.strip():
                self._other_output.append(line)
        return self._reports[test]

    def close(self):
        self._process.terminate()
        self._process.communicate()
        self._bytecode.cleanup()

    def _note(self, report):
        if report["outcome"] == "skipped":  # pytest insists on a tuple, which JSON lacks.
            report["longrepr"] = tuple(report["longrepr"])
        self._reports[report["nodeid"]].append(report)
        if report["when"] == "teardown":
            self._finished.add(report["nodeid"])


def _guest_of(item):
    return item.callspec.params.get("guest", "") if hasattr(item, "callspec") else ""


def _variables_for(kind):
    """A kind such as `systemd-6.12` names its kernel."""
    _, _, linux = kind.partition("-")
    return {**os.environ, "GUEST_LINUX": linux} if linux else None


def _can_boot(kind):
    return _find("kernel.sh", kind) and shutil.which("qemu-system-x86_64")


def _find(script, kind):
    """Return the folder of what a script makes, or nothing if it has not been made."""
    command = ["bash", _SCRIPTS / script, "find"]
    found = subprocess.run(command, env=_variables_for(kind), stdout=subprocess.PIPE, text=True)
    return found.stdout.strip()
