"""The kubelet's settings: whether it pins containers itself, and which CPUs it keeps back."""

import json
import os
import socket
import struct
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from corelot.formats.text import fields
from corelot.formats.text.documents import read_documents
from corelot.formats.text.fields import optional
from corelot.host.platform import platform
from corelot.kube.agent.options import NodeAgentOptions
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError
from corelot.model.node_constraints import OperatingSystem

_MANAGERS = {"cpu_manager_state": "cpuManagerPolicy", "memory_manager_state": "memoryManagerPolicy"}


def conflicting_policy(folder: Path) -> str:
    """Return why the agent must leave cpusets to the kubelet, if it must."""
    for file, setting in _MANAGERS.items():
        try:
            policy = str(json.loads((folder / file).read_bytes())["policyName"])
        except FileNotFoundError:
            # On Windows the managers exist only behind a feature gate.
            is_optional = platform.KIND is OperatingSystem.WINDOWS and folder.is_dir()
            if file == "cpu_manager_state" and not is_optional:
                cause = f"there is no {folder / file}, so the kubelet's CPU policy is not known"
                raise CorelotError(f"{cause}; name its folder with --kubelet-dir") from None
        except OSError as error:
            raise CorelotError(f"cannot read {folder / file}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError):
            raise CorelotError(f"{folder / file} names no policy") from None
        else:
            if policy.lower() != "none":
                return f"the kubelet's {setting} is {policy}, and it would undo the agent's pins"
    return ""


def reserved_cpus(options: NodeAgentOptions) -> CpuSet:
    """Return its `reservedSystemCPUs`. A flag overrides the drop-ins, and those the main file."""
    flags, root = _flags(options.pod_resources_socket)
    if "reserved-cpus" in flags:
        return fields.under(
            "the kubelet's --reserved-cpus", fields.cpu_list, flags["reserved-cpus"]
        )
    main, more = (
        root / flags[n].lstrip("/") if n in flags else None for n in ("config", "config-dir")
    )
    files = [
        main or options.kubelet_dir / "config.yaml",
        *sorted(more.rglob("*.conf") if more else ()),
    ]
    found = EMPTY
    for file in filter(os.path.exists, files):
        for document in read_documents(str(file))[:1]:
            found = document.read(
                partial(optional, path="reservedSystemCPUs", read=fields.cpu_list, default=found)
            )
    return found


def _flags(own_socket: Path) -> tuple[dict[str, str], Path]:
    """Return those of whoever listens there, and its root folder. Any pod could take its name."""
    if platform.KIND is OperatingSystem.WINDOWS:
        return {}, Path("/")
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(own_socket))
        [pid] = struct.unpack_from(
            "i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        pairs = (
            word[2:].split("=", 1) if "=" in word else (word[2:], after)
            for word, after in pairwise(words)
            if word.startswith("--")
        )
        return {name: value for name, value in pairs if value}, Path(f"/proc/{pid}/root")
    return {}, Path("/")
