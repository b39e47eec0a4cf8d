"""Move running instances out of the places where a stored root may still have them.

Those are ROOT/reclaim in the hierarchy of the cpu controller, and a root inside a slice. A second
run finishes one that was cut short.
"""

import os
from contextlib import suppress

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import root as cgroup_root
from corelot.host.linux.cgroup.root import BATCH, CgroupRoot

# What must hold from the moment of the move. The first `converge` sets the rest.
_CARRIED = "cpuset.mems", "cpuset.cpus", "cgroup.freeze", "freezer.state"


def move_instances(root: CgroupRoot) -> None:
    for old in filter(None, (root.former, root.idle and root.cpu)):
        _move_leaves(f"{old}/{BATCH}", root.idle)
        cgroup_root.remove_group(f"{old}/{BATCH}")
    if root.former:
        _move_leaves(root.former, root.cpuset)
        with suppress(OSError):  # Another home may need its parent as it is. `down` tries again.
            cgroup_root.remove_former(root)


def _move_leaves(source: str, destination: str) -> None:
    for name in cgroup_root.instances_in(source):
        old, new = f"{source}/{name}", f"{destination}/{name}"
        os.makedirs(new, 0o755, exist_ok=True)
        for file in _CARRIED:
            if value := pseudofs.read_or_empty(f"{old}/{file}"):
                pseudofs.write(f"{new}/{file}", value.replace("FREEZING", "FROZEN"))
        cgroup_root.move_all(old, new)
        cgroup_root.remove_group(old, timeout=1)
