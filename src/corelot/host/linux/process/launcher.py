"""Linux's `Launcher`."""

import marshal
import os
import resource
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from corelot.host.launcher import ExitRecords, Folders
from corelot.host.linux.process import exec_spec
from corelot.host.linux.process.handles import HeldProcess, bare_python
from corelot.host.linux.process.shim_client import ShimClient
from corelot.model.errors import CorelotError
from corelot.model.workload import Workload

_DRY_RUN, _CHECK_SECONDS = "corelot.host.linux.process.exec_check", 20


class Launcher:
    """Has the shim start each process, so that its output and status outlast the agent."""

    def __init__(self, folders: Folders) -> None:
        self.exit_records = ExitRecords(folders)
        self._shim = ShimClient(folders)
        # Each instance takes a descriptor. Workloads still get the limit that the agent was given.
        self._open_files = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._umask = os.umask(0o077)
        os.umask(self._umask)

    async def run(self) -> None:
        await self._shim.run()

    async def start_held(self, name: str, passed: Iterable[int]) -> HeldProcess:
        return await HeldProcess.create(
            lambda command, descriptors: self._shim.spawn(command, name, descriptors),
            self.exit_records,
            passed,
        )

    def prepare(
        self, workload: Workload, inherited: Mapping[str, str], own: Mapping[str, str]
    ) -> exec_spec.ExecSpec:
        spec = exec_spec.prepare(workload, inherited, own)
        spec["rlimits"] = {"nofile": self._open_files, **spec["rlimits"]}
        spec["umask"] = self._umask
        return spec

    def check(self, spec: exec_spec.ExecSpec) -> str:
        given = marshal.dumps(cast(dict[str, Any], spec))
        try:
            done = subprocess.run(
                bare_python(_DRY_RUN), input=given, stdout=subprocess.PIPE, timeout=_CHECK_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise CorelotError(f"the file system of {spec['program']!r} does not answer") from None
        failure = f"the check of {spec['program']!r} ended with status {done.returncode}"
        return done.stdout.decode(errors="replace") or failure * bool(done.returncode)

    async def flush(self, name: str) -> None:
        await self._shim.flush(name)

    def on_agent_exit(self, command: Sequence[str]) -> None:
        self._shim.on_agent_exit(command)

    def follow_agent(self) -> None:
        self._shim.follow_affinity()

    def close(self) -> None:
        self._shim.close()
