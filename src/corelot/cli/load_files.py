"""Files, checked against the machine that is to run them."""

import os
from collections.abc import Iterable
from functools import partial

from corelot.cli.output import complain
from corelot.formats.config.apply_request import check_runnable
from corelot.formats.config.inputs import Inputs, read_inputs
from corelot.formats.text.fields import FieldError, under
from corelot.host.cli_platform import cli_platform
from corelot.host.platform import platform
from corelot.library.local_machine import usable_topology
from corelot.model.workload import Workload


def read_files(files: Iterable[str]) -> Inputs:
    inputs = read_inputs(files)
    for warning in inputs.warnings:
        complain(warning)
    return inputs


def read_to_run(files: Iterable[str]) -> Inputs:
    inputs = read_files(files)
    for name in inputs.nodes:
        raise inputs.origins["nodes", name].error(
            "nodes are only for `corelot plan`; describe this machine under `agent`"
        )
    for workload, origin in inputs.workloads:
        origin.check(partial(_check, workload))
    try:
        platform.check_settings(inputs.settings)
    except FieldError as error:
        raise inputs.origins["agent", str(error.path[0])].error(error.cause) from None
    topology = usable_topology(inputs)
    named = any(workload.request.power for workload, _ in inputs.workloads)
    if named or inputs.objects or inputs.profiles or inputs.settings.node_config.sets_power:
        from corelot.cli.power_checks import check_power

        check_power(inputs, topology)
    return inputs


def _check(workload: Workload) -> None:
    check_runnable(workload)
    cli_platform.check_workload(workload)
    launch = workload.launch
    if launch.user:
        under("user", cli_platform.check_user, launch.user)
    if launch.cwd and not os.path.isdir(launch.cwd):
        raise FieldError(f"there is no folder {launch.cwd}; create it first", "cwd")
