"""From a workload and its place to what `spawn` takes."""

from collections.abc import Mapping

from corelot.host.environment import POLICY_VARIABLE, TREE_VARIABLE, expand
from corelot.host.windows import machine
from corelot.host.windows.job.spawn import ExecSpec
from corelot.model.cpuset import NumaSet
from corelot.model.workload import Qos, Workload


def prepare(workload: Workload, inherited: Mapping[str, str], own: Mapping[str, str]) -> ExecSpec:
    launch, request = workload.launch, workload.request
    # Names are the same in any case, so `Path` has to replace `PATH`.
    merged = {n.upper(): (n, v) for each in (inherited, launch.env, own) for n, v in each.items()}
    env = dict(merged.values())
    known = {**{name: value for name, (_, value) in merged.items()}, **env}
    _, _, nodes = own[POLICY_VARIABLE].partition(":")
    return ExecSpec(
        command=[expand(argument, known) for argument in launch.command],
        env=env,
        cwd=launch.cwd,
        tree=own[TREE_VARIABLE],
        idle=request.qos is Qos.RECLAIMED,
        node=_roomiest(NumaSet.parse(nodes)),
    )


def _roomiest(nodes: NumaSet) -> int | None:
    """A process can prefer only one node."""
    free = machine.free_memory(nodes)
    return max(nodes, key=lambda node: free.get(node, 0), default=None)
