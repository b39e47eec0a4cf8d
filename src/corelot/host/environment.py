"""The variables that a command is given, and `$(NAME)` in its arguments."""

import re
from collections.abc import Mapping

from corelot.host.enforcer import ProcessId

TREE_VARIABLE = "CORELOT_TREE"
POLICY_VARIABLE = "CORELOT_MEMORY_POLICY"
OWN_VARIABLES = ("CORELOT_INSTANCE", "CORELOT_CPUS", "CORELOT_NUMA", TREE_VARIABLE, POLICY_VARIABLE)

_PATH_AND_LOCALE = re.compile(r"PATH|LANG|LANGUAGE|LC_[A-Z]+|TZ")
_FOR_CORELOT = re.compile(
    r"CORELOT_(HOME|CLAIMS|ISOLATE_HOST)|PYTHON[A-Z0-9_]+|LD_LIBRARY_PATH|HOME"
)
_REFERENCE = re.compile(r"(\$?)\$\(([A-Za-z_][A-Za-z0-9_]*)\)")


def path_and_locale(env: Mapping[str, str]) -> dict[str, str]:
    """Return all that a workload takes from the command that applies it. None is a secret."""
    return {name: value for name, value in env.items() if _PATH_AND_LOCALE.fullmatch(name)}


def for_corelot(env: Mapping[str, str]) -> dict[str, str]:
    """Return those with which another process runs the same corelot."""
    return {name: value for name, value in env.items() if _FOR_CORELOT.fullmatch(name)}


def tree_mark(process: ProcessId) -> str:
    """Return the value by which a descendant is known after it has left its parent."""
    return f"{process.pid}-{process.started}"


def own_variables(
    instance: str, cpus: str, nodes: str, process: ProcessId, policy: str = ""
) -> dict[str, str]:
    """`policy` is the memory policy with its nodes, as in `bind:1`."""
    return dict(
        zip(OWN_VARIABLES, (instance, cpus, nodes, tree_mark(process), policy), strict=True)
    )


def expand(argument: str, env: Mapping[str, str]) -> str:
    """Replace `$(NAME)`. `$$(NAME)` keeps it, and so does a name that is not set."""

    def replacement(found: re.Match[str]) -> str:
        escaped, name = found.groups()
        return f"$({name})" if escaped else env.get(name, found[0])

    return _REFERENCE.sub(replacement, argument)
