"""`corelot kube agent` and `corelot kube release`."""

import asyncio
import dataclasses
import os
import re
import socket
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec.structs import replace

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.cli.commands.kube import read_selector
from corelot.cli.load_files import read_to_run
from corelot.cli.output import (
    FAILED,
    OK,
    File,
    JsonFlag,
    Kubeconfig,
    Repeated,
    complain,
    print_json,
)
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.settings import read_address
from corelot.formats.text.fields import under
from corelot.host.platform import platform
from corelot.kube.agent.options import CRI_PIPE, RELEASE, NodeAgentOptions
from corelot.model.errors import CorelotError, InputError, requires_extra
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.refusal import counted

_NRI_SOCKET, _KUBELET_DIR = Path("/var/run/nri/nri.sock"), Path("/var/lib/kubelet")
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_PIPE = re.compile(r"(?:npipe:)?\\+\.\\pipe\\(.+)")
_NAMESPACES = "KEY=VALUE: pin only the pods of namespaces with this label. Repeatable."
_UNLESS = "NAMESPACE/NAME: do nothing if this DaemonSet will start another agent here."

_NodeName = Annotated[str | None, Parameter(help="By default $NODE_NAME, or else the host name.")]
_NriSocket = Annotated[Path, Parameter(help=f"The runtime's; {_NRI_SOCKET} by default.")]
_CriPipe = Annotated[str, Parameter(help="The runtime's on Windows; containerd's by default.")]
_Advisor = Annotated[Path | None, Parameter(help="Take pool sizes from Katalyst's advisor here.")]
_KubeletDir = Annotated[Path, Parameter(help=f"Its --root-dir; {_KUBELET_DIR} by default.")]


def agent(
    *files: File,
    kubeconfig: Kubeconfig = None,
    node_name: _NodeName = None,
    nri_socket: _NriSocket = _NRI_SOCKET,
    cri_pipe: _CriPipe = CRI_PIPE,
    kubelet_dir: _KubeletDir = _KUBELET_DIR,
    advisor: _Advisor = None,
    namespace_selector: Annotated[Repeated, Parameter(help=_NAMESPACES)] = None,
    metrics: Annotated[str | None, Parameter(help="HOST:PORT for /healthz and /metrics.")] = None,
    observe: Annotated[bool, Parameter(help="Decide and report, but change nothing.")] = False,
) -> int:
    """Pin the containers of this Kubernetes node, and set its clocks.

    The files hold settings under `agent`, and power profiles. On TERM or Ctrl-C it ends and leaves
    the node as it is; `corelot kube release` restores it.

    For example:

      corelot kube agent --metrics '[::]:9464'
      corelot kube agent /etc/corelot/node.yaml --observe
    """
    options = _options(kubeconfig, node_name, nri_socket, cri_pipe, kubelet_dir)
    selector = read_selector("--namespace-selector", namespace_selector)
    if advisor and platform.KIND is not OperatingSystem.LINUX:
        raise InputError("--advisor needs Unix sockets, which only Linux has; leave it out")
    options = dataclasses.replace(
        options,
        namespace_selector=selector,
        observe=observe,
        advisor=advisor and advisor.absolute(),
    )
    settings = _settings(files, metrics)
    with requires_extra("kube"):
        from corelot.kube.agent.daemon import serve
    serve(Home.from_environment(), settings, options)
    return OK


def release(
    *,
    kubeconfig: Kubeconfig = None,
    node_name: _NodeName = None,
    nri_socket: _NriSocket = _NRI_SOCKET,
    cri_pipe: _CriPipe = CRI_PIPE,
    kubelet_dir: _KubeletDir = _KUBELET_DIR,
    unless_daemonset: Annotated[str | None, Parameter(help=_UNLESS)] = None,
    json: JsonFlag = False,
) -> int:
    """Unpin this node's containers, and restore their quotas and the power settings.

    An agent that is running does it, with its own options, and then stays idle until it is
    started again.

    For example:

      kubectl exec -n NAMESPACE AGENT-POD -- corelot kube release
    """
    options = _options(kubeconfig, node_name, nri_socket, cri_pipe, kubelet_dir)
    if unless_daemonset is not None and _is_still_installed(options, unless_daemonset):
        complain(f"{unless_daemonset} still runs on {options.node}, so that stays as it is")
        return OK
    client = Client(Home.from_environment())
    if client.is_running():
        if client.status()["agent"]["enforcement"] not in ("nri", "cri", "none"):
            raise CorelotError("the agent here is not for Kubernetes; `corelot down` stops it")
        done = client.request("POST", RELEASE)
    else:
        with requires_extra("kube"):
            from corelot.kube.agent.daemon import release_alone
        done = release_alone(client.home, options)
    for problem in (*done["problems"], *done["notes"]):
        complain(problem)
    if json:
        print_json(done)
    else:
        outcome = "is not fully released; run this again" if done["problems"] else "is released"
        print(f"unpinned {counted(done['containers'], 'container')}; {done['node']} {outcome}")
    return FAILED if done["problems"] else OK


def _is_still_installed(options: NodeAgentOptions, daemonset: str) -> bool:
    namespace, _, name = daemonset.partition("/")
    if not (_NODE_NAME.fullmatch(namespace) and _NODE_NAME.fullmatch(name)):
        raise InputError("--unless-daemonset: write NAMESPACE/NAME")
    with requires_extra("kube"):
        from corelot.kube.agent.release import is_still_installed
    return asyncio.run(is_still_installed(options.kubeconfig, options.node, namespace, name))


def _options(
    kubeconfig: Path | None, name: str | None, nri_socket: Path, cri_pipe: str, kubelet_dir: Path
) -> NodeAgentOptions:
    if platform.KIND is OperatingSystem.LINUX and cri_pipe != CRI_PIPE:
        raise InputError("--cri-pipe is for Windows; on Linux, give --nri-socket")
    if platform.KIND is OperatingSystem.WINDOWS and nri_socket != _NRI_SOCKET:
        raise InputError("--nri-socket is for Linux; on Windows, give --cri-pipe")
    # The kubelet and crictl write it as npipe:////./pipe/NAME.
    if not (pipe := _PIPE.fullmatch(cri_pipe.replace("/", "\\"))):
        raise InputError(f"--cri-pipe: write a named pipe, such as {CRI_PIPE}")
    if name is None:
        name = os.environ.get("NODE_NAME") or socket.gethostname().lower()
    if not _NODE_NAME.fullmatch(name):
        raise InputError(
            f"--node-name: {name[:60]!r} is no name of a Node; see `kubectl get nodes`"
        )
    return NodeAgentOptions(
        node=name,
        kubeconfig=kubeconfig and kubeconfig.absolute(),
        nri_socket=nri_socket.absolute(),
        kubelet_dir=kubelet_dir.absolute(),
        cri_pipe=rf"\\.\pipe\{pipe[1]}",
    )


def _settings(files: tuple[str, ...], metrics: str | None) -> AgentSettings:
    inputs = read_to_run(files)
    for _, origin in inputs.workloads:
        raise origin.error("a Kubernetes node takes its work as pods; remove this")
    settings = read_apply_request(inputs.apply_request()).settings(AgentSettings())
    under("agent", platform.check_settings, settings)
    if metrics is None:
        return settings
    return replace(settings, metrics=under("--metrics", read_address, metrics))
