"""The node agent as a process, with made-up sysfs and a stand-in runtime.

Run as a module, it is `corelot` with its first argument in place of the root folder.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import grpc

from corelot.agent.client import Client
from corelot.agent.home import Home
from tests.formats.topology.made_up import CPU, NODE, write_folder
from tests.support.needs import REPOSITORY
from tests.support.nri_runtime import Runtime

TSC = 2_400_000_000
POLICY = {
    "cpuinfo_min_freq": 1_200_000,
    "cpuinfo_max_freq": 3_600_000,
    "scaling_driver": "intel_pstate",
    "scaling_available_governors": "performance powersave",
    "scaling_governor": "powersave",
    "scaling_min_freq": 1_200_000,
    "scaling_max_freq": 3_600_000,
}


def two_sockets(cpus):
    """Each is a NUMA node of 4Gi, and siblings are adjacent."""
    halves = f"0-{cpus // 2 - 1}", f"{cpus // 2}-{cpus - 1}"
    files = {f"{CPU}/online": f"0-{cpus - 1}", f"{NODE}/has_memory": "0-1"}
    for cpu in range(cpus):
        files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu & ~1}-{cpu | 1}"
        files[f"{CPU}/cpu{cpu}/topology/core_siblings_list"] = halves[cpu * 2 // cpus]
        files |= {f"{CPU}/cpu{cpu}/cpufreq/{file}": text for file, text in POLICY.items()}
    for node, distances in enumerate(["10 21", "21 10"]):
        files[f"{NODE}/node{node}/cpulist"] = halves[node]
        files[f"{NODE}/node{node}/distance"] = distances
        files[f"{NODE}/node{node}/meminfo"] = f"Node {node} MemTotal:  4194304 kB"
    return files | {"sys/fs/cgroup/cgroup.controllers": "cpuset cpu"}


class NodeAgent(ExitStack):
    def __init__(self, name, folder, kubeconfig, cpus, **settings):
        super().__init__()
        self.name, self.folder, self.kubeconfig = name, folder, kubeconfig
        write_folder(folder, two_sockets(cpus))
        (folder / "settings.json").write_text(
            json.dumps({"agent": {"tsc": {"hz": TSC}, **settings}})
        )
        self.set_policy("none")
        self.runtime = self.enter_context(Runtime(folder / "nri.sock", folder / "sys/fs/cgroup"))
        self.client, self.process = Client(Home(folder / "home")), None

    def set_policy(self, policy):
        write_folder(self.folder, {"cpu_manager_state": json.dumps({"policyName": policy})})

    def serve_pod_resources(self, reply):
        """Stand in for the kubelet, which would need a device plugin."""
        (folder := self.folder / "pod-resources").mkdir()
        methods = {"List": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
        handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        server = grpc.server(self.enter_context(ThreadPoolExecutor(1)), [handler])
        server.add_insecure_port(f"unix:{folder}/kubelet.sock")
        server.start()
        self.callback(lambda: server.stop(0).wait())

    def start(self, *flags):
        with (self.folder / "log").open("a") as log:
            self.process = self._spawn("agent", self.folder / "settings.json", *flags, stderr=log)
        self.callback(self.process.wait)
        self.callback(self.process.kill)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def release(self):
        return json.loads(self._spawn("release", "--json", stdout=subprocess.PIPE).communicate()[0])

    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        assert self.process.poll() is None, self.log()
        return self.client.status() if self.client.is_running() else None

    def clocks(self):
        """Return what each file of cpufreq holds, and when it was written."""
        files = (self.folder / CPU).glob("cpu*/cpufreq/*")
        return {
            (int(f.parts[-3][3:]), f.name): (f.read_text().strip(), f.stat().st_mtime_ns)
            for f in files
        }

    def _spawn(self, command, *arguments, **options):
        flags = "--kubeconfig", self.kubeconfig, "--node-name", self.name
        flags += "--nri-socket", self.runtime.socket, "--kubelet-dir", self.folder
        return subprocess.Popen(
            [sys.executable, "-m", __name__, self.folder, "kube", command, *flags, *arguments],
            env={**os.environ, "CORELOT_HOME": str(self.client.home.path)},
            cwd=REPOSITORY,
            **options,
        )


if __name__ == "__main__":
    from pathlib import Path

    from corelot.cli import main
    from corelot.cli.commands import kube_agent
    from corelot.host.linux import pseudofs

    def write_whole(path, value):
        """A file of sysfs takes a new value, and an ordinary one would keep the old one's end."""
        write(path, value)
        os.truncate(path, len(str(value)))

    write, pseudofs.write = pseudofs.write, write_whole
    kube_agent.NodeAgentOptions = partial(kube_agent.NodeAgentOptions, root=Path(sys.argv[1]))
    main.main(sys.argv[2:])
