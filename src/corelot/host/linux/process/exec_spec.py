"""The arguments, environment and account with which a command starts."""

import os
import pwd
from collections.abc import Mapping
from typing import TypedDict

from corelot.host.environment import POLICY_VARIABLE, expand, path_and_locale
from corelot.host.linux.process.pre_exec import Account, Memory
from corelot.model.cpuset import NumaSet
from corelot.model.errors import InputError
from corelot.model.workload import Workload


class ExecSpec(TypedDict):
    """The arguments of `pre_exec.exec_command`."""

    command: list[str]
    env: dict[str, str]
    cwd: str | None
    account: Account | None
    rlimits: dict[str, tuple[int, int]]
    memory: Memory | None
    program: str
    umask: int | None


def prepare(workload: Workload, inherited: Mapping[str, str], own: Mapping[str, str]) -> ExecSpec:
    launch, account, env = workload.launch, None, dict(inherited)
    if launch.user and (user := find_user(launch.user)).pw_uid != os.geteuid():
        account = user.pw_uid, user.pw_gid, os.getgrouplist(user.pw_name, user.pw_gid)
        # Root's environment may hold secrets.
        env = path_and_locale(env) | _of_account(user)
    if launch.cwd and "PWD" in env:
        env["PWD"] = os.path.abspath(launch.cwd)
    env |= {**launch.env, **own}
    command = [expand(argument, env) for argument in launch.command]
    policy, _, nodes = own[POLICY_VARIABLE].partition(":")
    named = workload.request.memory_policy is not None
    return ExecSpec(
        command=command,
        env=env,
        cwd=launch.cwd,
        account=account,
        rlimits=launch.rlimits,
        memory=(policy, [*NumaSet.parse(nodes)], named) if policy else None,
        program=launch.command[0],
        umask=None,
    )


def login_variables() -> dict[str, str]:
    """Return those that every process of this user has."""
    try:
        return _of_account(pwd.getpwuid(os.geteuid()))
    except KeyError:  # As in a container.
        return {}


def _of_account(user: pwd.struct_passwd) -> dict[str, str]:
    return {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}


def find_user(name: str) -> pwd.struct_passwd:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise InputError(f"this machine has no user {name[:40]!r}; create it first") from None
    if os.geteuid() not in (0, user.pw_uid):
        raise InputError(f"only root can start work as {name!r}; use sudo, or remove the user")
    return user
