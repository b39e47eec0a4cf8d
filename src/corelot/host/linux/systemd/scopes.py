"""The two transient scopes that corelot takes from systemd: the root's, and the idle group's.

Both lie at the top, beside system.slice. So a fence around the slices does not narrow them,
reclaimed work yields to every slice, and no controller is turned on inside a slice.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from corelot.host.linux.cgroup import (
    choose_parent,
    controllers as cgroup_controllers,
    files as cgroup_files,
    root as cgroup_root,
)
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.host.linux.cgroup.root import BATCH, HOLDER, CgroupRoot
from corelot.host.linux.systemd import manager as systemd, shutdown_unit
from corelot.model.errors import CorelotError

_IDLE_WEIGHT, _LOWEST_WEIGHT = 0, 1  # systemd knows the first since version 252.
# It is nobody's child, and it ends unless it is told that it has arrived in its leaf.
_HOLD = "exec 3<&0; (read -r arrived <&3 && exec sleep 2147483647 3<&-) >/dev/null 2>&1 & echo $!"


def enter(name: str) -> dict[str, str]:
    """Move this process into a new scope, and return the parents for the root, by hierarchy."""
    # With the pid, since the last agent's scope may not have been collected yet.
    unit = f"{name}-{os.getpid()}.scope"
    systemd.start_scope(unit, os.getpid(), _properties(name, "corelot and its workloads"))
    return choose_parent.parents_in_scope()


def idle_beside(root: CgroupRoot) -> str:
    """Return where the idle group of a root belongs. `hold_idle` gives a scope its final name."""
    if root.cpu is None:
        return ""
    if not any(map(root.scope_around, root.distinct)):
        return f"{root.cpu}.{BATCH}"
    if root.unified:
        return _idle_in_scope(root, 0)
    return f"{find_hierarchies()['cpu'].mount}/{root.name}.{BATCH}"


def hold_idle(root: CgroupRoot, remember: Callable[[CgroupRoot], None]) -> CgroupRoot:
    """See that the idle group's scope runs and has its holder. Return the root as it is then."""
    scope = root.scope_around(root.idle)
    if not scope or cgroup_files.members([f"{root.idle}/{HOLDER}"]):
        return root
    with _holder() as pid:
        if not cgroup_files.is_populated(scope):
            remember(root := replace(root, idle=_idle_in_scope(root, pid)))
            _start_idle(root, pid)
        os.makedirs(f"{root.idle}/{HOLDER}", 0o755, exist_ok=True)
        cgroup_root.move(f"{root.idle}/{HOLDER}", pid)
    return root


def is_in_slice(root: CgroupRoot) -> bool:
    """Tell whether a stored root lies in a unit that corelot took, and that is not at the top."""
    unit = os.path.dirname(root.cpuset)
    taken = root.scope_around(root.cpuset) or unit.endswith("-workloads.service")
    if not root.unified or root.setting or not taken or not systemd.is_running():
        return False
    return os.path.dirname(unit) != _top()


def await_end(root: CgroupRoot) -> None:
    """Wait until systemd has removed the empty scopes, and taken their controllers back."""
    if root.unified and (scopes := list(filter(None, map(root.scope_around, root.tops)))):
        systemd.wait_until(
            lambda: all(cgroup_files.is_populated(s) or not os.path.isdir(s) for s in scopes)
        )
        systemd.drain_queue()
        # systemd can make the cgroup of an earlier scope anew, and then forget that unit.
        for earlier in Path(_top()).glob(f"{root.name}-*.scope"):
            if not cgroup_files.is_populated(str(earlier)):
                cgroup_root.remove_group(str(earlier))


def _top() -> str:
    return choose_parent.scope_manager(find_hierarchies()[UNIFIED])


def _idle_in_scope(root: CgroupRoot, holder: int) -> str:
    return f"{_top()}/{root.name}-{holder}-{BATCH}.scope/{root.name}.{BATCH}"


def _start_idle(root: CgroupRoot, holder: int) -> None:
    unit = os.path.basename(os.path.dirname(root.idle))
    properties = _properties(root.name, "corelot's reclaimed workloads")
    if "cpu" not in _controllers():  # A weight would turn it on.
        systemd.start_scope(unit, holder, properties)
        return
    try:
        systemd.start_scope(unit, holder, [*properties, ("CPUWeight", ("t", _IDLE_WEIGHT))])
    except CorelotError:
        systemd.start_scope(unit, holder, [*properties, ("CPUWeight", ("t", _LOWEST_WEIGHT))])


def _properties(name: str, description: str) -> systemd.Properties:
    return [
        ("Description", ("s", description)),
        ("Slice", ("s", "-.slice")),
        ("DelegateControllers", ("as", _controllers())),
        *shutdown_unit.dependencies_of_scopes(name),
    ]


def _controllers() -> list[str]:
    """On version 1 corelot needs no delegation for cpu, which would put every slice under it."""
    if UNIFIED not in find_hierarchies():
        return ["memory"]
    return cgroup_controllers.harmless(_top())


@contextmanager
def _holder() -> Iterator[int]:
    with subprocess.Popen(
        ["/bin/sh", "-c", _HOLD],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        cwd="/",
        env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        start_new_session=True,
    ) as shell:
        assert shell.stdin
        assert shell.stdout
        if not (pid := shell.stdout.readline().strip()).isdigit():
            raise CorelotError("cannot start the process that holds the idle scope")
        yield int(pid)
        shell.stdin.write(b"\n")
