"""The public surface as it is, in the lines of docs/surface.txt."""

import inspect
import re
from types import SimpleNamespace
from unittest.mock import Mock

import corelot
from corelot.agent.api.server import ApiServer
from corelot.agent.features.interference import InterferenceFeature
from corelot.agent.features.power import PowerFeature
from corelot.agent.katalyst import constants
from corelot.cli import main
from corelot.daemon.monitoring import Monitoring
from corelot.formats.config.schema import file_schema
from corelot.formats.kubernetes import scheduler_contract
from corelot.formats.kubernetes.pods import annotations
from corelot.formats.kubernetes.pods.gang import GANG_SIZE
from corelot.host.environment import OWN_VARIABLES
from corelot.kube.agent.options import RELEASE
from corelot.model.refusal import Reason
from tests.support.needs import REPOSITORY

LISTED = [
    line
    for line in (REPOSITORY / "docs/surface.txt").read_text().splitlines()
    if line and not line.startswith("#")
]
# The keys of these are names or ids.
BY_NAME = {
    *("placed", "unplaced", "nodes", "changes", "logs", "numa", "numa_details"),
    *("nodes.*.pools", "nodes.*.power", "nodes.*.advice.pools", "explain.refusing_nodes"),
    *("numa_details.*.distances", "numa_details.*.hugepages"),
}


def listed(kind):
    return {line.removeprefix(f"{kind} ") for line in LISTED if line.startswith(f"{kind} ")}


def commands():
    grouped = (f"{group} {name}" for group, (_, names) in main._GROUPS.items() for name in names)
    for words in map(str.split, (*main._COMMANDS, *grouped)):
        root, *_, app = main.app_for(words).parse_commands(words)[1]
        yield " ".join(words)
        for argument in app.assemble_argument_collection(default_parameter=root.default_parameter):
            yield from (" ".join([*words, name]) for name in argument.names if name[0] == "-")


def routes():
    service = SimpleNamespace(
        document_names=["status", *PowerFeature.documents(Mock())],
        routes=InterferenceFeature.routes(Mock()),
    )
    server = ApiServer(service, Monitoring(None, None, ""), None, None)
    yield from (f"{r.method} {r.path}" for r in server.routes())
    yield f"POST {RELEASE}"


def annotation_names():
    yield from annotations.POD_KEYS
    names = (each for each in vars(scheduler_contract).values() if isinstance(each, str))
    yield from (name for name in names if re.fullmatch(r"(\w+\.)?corelot/[\w-]+", name))
    yield GANG_SIZE
    yield from (constants.PID, constants.UNREPORTED)


def file_keys(form, path=""):
    for key, below in form.get("properties", {}).items():
        yield f"{path}{key}"
        yield from file_keys(below, f"{path}{key}.")
    yield from (f"{path[:-1]}: {word}" for word in form.get("enum", ()) if isinstance(word, str))
    for inner in filter(None, (*form.get("anyOf", ()), form.get("items"))):
        yield from file_keys(inner, path)


def python_names():
    for name in corelot.__all__:
        found = getattr(corelot, name)
        if inspect.isfunction(found):
            given = inspect.signature(found).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in given]
            yield f"{name}{inspect.Signature(bare)}"
        else:
            yield f"{name}({found.__base__.__name__})" if inspect.isclass(found) else name


def json_keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, f"{path}[]")}
    found = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        below = f"{path}.{'*' if path in BY_NAME else key}".lstrip(".")
        found |= {below.removesuffix(".*"), *json_keys(item, below)}
    return found


FIXED = {
    "command": commands,
    "key": lambda: file_keys(file_schema()["else"]),
    "route": routes,
    "annotation": annotation_names,
    "python": python_names,
    "reason": lambda: (each.value for each in Reason),
    "variable": lambda: OWN_VARIABLES,
}
