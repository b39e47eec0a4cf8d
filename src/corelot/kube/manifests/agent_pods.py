"""The pod of the node agent, on Linux and on Windows."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from corelot.kube.manifests.parts import METRICS, METRICS_PORT, Component, Manifest, probe
from corelot.model.errors import InputError

# The name, the path on the node and in the container, what must be there, and whether it is read.
_FOLDERS = (
    ("state", "/var/lib/corelot", "DirectoryOrCreate", False),
    ("nri", "/var/run/nri", "DirectoryOrCreate", False),
    ("kubelet", "/var/lib/kubelet", "Directory", True),
)
_SOCKET = re.compile(r"(/\w[\w.-]*){3,}", re.ASCII)
_NODE_NAME = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
# With the node's processes in view, this is the node's own file, and needs no mount that can fail.
_NODE_TIME_ZONE = {"name": "TZ", "value": ":/proc/1/root/etc/localtime"}
# A HostProcess container has the host's PATH, and its image lies in that folder.
_ON_WINDOWS = [r"%CONTAINER_SANDBOX_MOUNT_POINT%\Python\python.exe", "-m", "corelot"]


def read_socket(path: str) -> str:
    """Its folder is mounted, so that may hold none of the other mounts."""
    folder, taken = PurePosixPath(path).parent, (PurePosixPath(each[1]) for each in _FOLDERS)
    if not _SOCKET.fullmatch(path) or any(each.is_relative_to(folder) for each in taken):
        raise InputError("write the absolute path of a socket in a folder of its own")
    return path


def linux_pod(
    component: Component, image: str, selector: Mapping[str, str], flags: list[str], advisor: str
) -> Manifest:
    """`advisor` is the socket of Katalyst's, if that is to size the pools."""
    folders = list(_FOLDERS)
    if advisor:
        flags = [*flags, f"--advisor={advisor}"]
        folders.append(("advisor", str(PurePosixPath(advisor).parent), "DirectoryOrCreate", False))
    container = {
        **_container(component, image, flags, ["corelot"]),
        "env": [_NODE_NAME, _NODE_TIME_ZONE],
        # This gives it the node's cgroups, a writable /sys, and /dev/kvm for the TSC rate.
        "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
        "volumeMounts": [
            {"name": "tmp", "mountPath": "/tmp"},  # For the certificates of a kubeconfig.
            *({"name": name, "mountPath": path, "readOnly": ro} for name, path, _, ro in folders),
        ],
    }
    return {
        **_pod("linux", selector, container),
        "hostPID": True,  # To read how long the threads of pods wait for a CPU.
        "volumes": [
            {"name": "tmp", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
            *(
                {"name": n, "hostPath": {"path": path, "type": kind}}
                for n, path, kind, _ in folders
            ),
        ],
    }


def windows_pod(
    component: Component, image: str, selector: Mapping[str, str], flags: list[str]
) -> Manifest:
    container = {
        **_container(component, image, flags, _ON_WINDOWS),
        "command": _ON_WINDOWS,
        "env": [_NODE_NAME, {"name": "CORELOT_HOME", "value": r"C:\var\lib\corelot"}],
    }
    # Only the system's account may open the jobs of containers.
    options = {"hostProcess": True, "runAsUserName": r"NT AUTHORITY\SYSTEM"}
    return {
        **_pod("windows", selector, container),
        "os": {"name": "windows"},
        "hostNetwork": True,
        "securityContext": {"windowsOptions": options},
    }


def _container(component: Component, image: str, flags: list[str], corelot: list[str]) -> Manifest:
    unless = f"--unless-daemonset={component.namespace}/{component.name}"
    return {
        "name": "agent",
        "image": image,
        "args": ["kube", "agent", METRICS, *flags],
        "env": [_NODE_NAME],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        # No CPU limit: the runtime waits only two seconds for an answer.
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        # A restart would not mend what /healthz reports, so that decides only on readiness.
        "startupProbe": probe("/metrics", seconds=5, failures=30),
        "livenessProbe": probe("/metrics", seconds=5, failures=6),
        "readinessProbe": probe("/healthz", seconds=5, failures=3),
        # Once the runtime is stopping this container, it takes no updates from a new plugin.
        "lifecycle": {"preStop": {"exec": {"command": [*corelot, "kube", "release", unless]}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _pod(system: str, selector: Mapping[str, str], container: Manifest) -> Manifest:
    return {
        "priorityClassName": "system-node-critical",
        "terminationGracePeriodSeconds": 120,
        "nodeSelector": {**selector, "kubernetes.io/os": system},
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
    }
