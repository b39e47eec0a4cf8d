"""A guest with a real kubelet and containerd, as a node of a control plane on this machine.

The guest's network leads to the API server and nowhere else. Commands go over a serial line.
"""

import base64
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.lab.control_plane import PROGRAMS, SERVICE_IP
from tests.support.needs import REPOSITORY, need

NAME = "guest"
SCRIPTS = REPOSITORY / "tests/lab/guest"

_SERVER, _END = f"{SERVICE_IP}:443", "status of the command: "
_SHELL = "exec <>/dev/ttyS1 >&0 2>&0; stty raw -echo; echo up; cat | bash"


def made_by(script, **variables):
    command, env = ["bash", SCRIPTS / script, "find"], os.environ | variables
    found = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=env)
    need(found.stdout, f"needs what {script} fetches; run `make test-cluster`")
    return Path(found.stdout.strip())


class GuestNode(ExitStack):
    def __init__(self, plane, driver, suite="trixie"):
        """containerd comes from that `suite` of Debian."""
        need(shutil.which("qemu-system-x86_64"), "needs QEMU; run `make test-cluster`")
        super().__init__()
        self._plane, self.driver = plane, driver
        self._runtime = made_by("runtime.sh", CONTAINERD_SUITE=suite)
        self.modules = made_by("fakefreq.sh")

    def __enter__(self):
        try:
            self._boot()
            self.put_kubeconfig(self._plane.kubeconfig, "/run/kubelet.kubeconfig")
            self.script("up", self.driver, "/run/kubelet.kubeconfig", self._runtime)
        except BaseException:
            self.close()
            raise
        return self

    def run(self, command, *, check=True):
        self._line.write(f"({command}) </dev/null; printf '\\n{_END}%s\\n' $?\n")
        self._line.flush()
        lines = []
        while not (line := self._line.readline()).startswith(_END):
            assert line, "the guest has stopped"
            lines.append(line)
        output = "".join(lines).strip()
        assert not check or line.split()[-1] == "0", f"{command}: {output}"
        return output

    def script(self, *arguments):
        self.run(shlex.join(["bash", str(SCRIPTS / "node.sh"), *map(str, arguments)]))

    def corelot(self, *arguments):
        return self.run(shlex.join([sys.executable, "-m", "corelot", *arguments]))

    def put_kubeconfig(self, source, path):
        document = json.loads(source.read_text())
        document["clusters"][0]["cluster"]["server"] = f"https://{_SERVER}"
        text = base64.b64encode(json.dumps(document).encode()).decode()
        self.run(f"mkdir -p {Path(path).parent}; echo {text} | base64 -d >{path}")

    def _boot(self):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="corelot-test-")))
        server = self.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(folder / "line"))
        server.listen()
        server.settimeout(300)
        port = self._plane.server.rpartition(":")[2]
        relay = f"{self._runtime}/bin/busybox nc 127.0.0.1 {port}"
        devices = "-serial", f"unix:{folder}/line", "-nic"
        devices += (f"user,model=virtio-net-pci,restrict=on,guestfwd=tcp:{_SERVER}-cmd:{relay}",)
        path = f"{self._runtime}/bin:{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"
        kind = "systemd" if self.driver == "systemd" else "cgroup2"
        process = subprocess.Popen(
            ["bash", SCRIPTS / "boot.sh", kind, f"PATH={path}", "bash", "-c", _SHELL],
            env={**os.environ, "GUEST_DEVICES": "\n".join(devices)},
        )
        self.callback(process.wait)
        self.callback(process.terminate)
        connection = self.enter_context(server.accept()[0])
        connection.settimeout(300)
        self._line = self.enter_context(connection.makefile("rw", errors="replace"))
        assert self._line.readline().strip().endswith("up")
