"""Standard output is for the result, standard error for everything else."""

import json
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from corelot.model.errors import InputError, escape_control_chars

OK, FAILED, BAD_INPUT, RUN_FAILED = 0, 1, 2, 125

Kubeconfig = Annotated[
    Path | None,
    Parameter(help="The credentials. By default $KUBECONFIG, the pod's own, or ~/.kube/config."),
]
Repeated = Annotated[list[str] | None, Parameter(consume_multiple=False, json_list=False)]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON document.")]


def _no_option(_: object, given: str | tuple[str, ...] | None) -> None:
    for word in [given] if isinstance(given, str) else given or ():
        if word.startswith("-") and word != "-":
            raise InputError(f"unknown option {word}; see --help, or write a file as ./{word}")


PATH_OR_DASH = Parameter(allow_leading_hyphen=True, validator=_no_option)
File = Annotated[
    str, PATH_OR_DASH, Parameter(name="FILE", help="YAML or JSON; - is standard input.")
]


def print_json(document: object) -> None:
    sys.stdout.write(json.dumps(document) + "\n")


def complain(message: str) -> None:
    print(f"corelot: {escape_control_chars(message)}", file=sys.stderr)
