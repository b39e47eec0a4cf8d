"""The functions that `corelot` exports. They return what `--json` prints, so one promise holds."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from corelot.formats.config.inputs import read_inputs
from corelot.formats.report.plan import explanation, instance_called, plan_document
from corelot.formats.report.topology import topology_document
from corelot.formats.text.documents import Document, parse_documents
from corelot.formats.topology.load import read_machine
from corelot.host.platform import platform
from corelot.library.local_machine import host_tsc
from corelot.library.planning import plan_input_from, timed_plan
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

Source = str | os.PathLike[str] | Mapping[str, Any]


def topology(machine: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Describe a shape, a file or a folder, or else this machine."""
    if machine is None:
        return _as_printed(topology_document(replace(platform.read_live(), tsc=host_tsc().tsc)))
    return _as_printed(topology_document(read_machine(os.fspath(machine))))


def plan(
    *sources: Source, drain: str | Iterable[str] = (), explain: str | None = None
) -> dict[str, Any]:
    """Say where workloads would run, and change nothing.

    A source is the path of a file, or a mapping with a file's keys. Work that finds no place is
    under `unplaced`, and what the command would say about the input is under `warnings`.
    """
    if not sources:
        raise InputError("there is nothing to plan; give the path of a file, or a mapping")
    inputs = read_inputs(_readable(source, n) for n, source in enumerate(sources, 1))
    given, notes = plan_input_from(inputs, [drain] if isinstance(drain, str) else list(drain))
    instance = None if explain is None else instance_called(explain, given, "explain")
    result, seconds = timed_plan(given)
    document = plan_document(result, seconds)
    if instance:
        document["explain"] = explanation(instance, result)
    document["warnings"] = inputs.warnings + notes
    return _as_printed(document)


def cpu_ids(cpulist: str) -> list[int]:
    """Return the members of a set as the documents write it, such as `0-3,8`, in order."""
    return list(CpuSet.parse(cpulist))


def _readable(source: Source, position: int) -> str | Document:
    if not isinstance(source, Mapping):
        return os.fspath(source)
    name = f"source {position}"
    try:
        text = json.dumps(source, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: {error}") from None
    [document] = parse_documents(text.encode(), name, Path.cwd())
    return replace(document, line_of=lambda _: None)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"no file can hold a {type(value).__name__}; give text, a number or a list")


def _as_printed(document: object) -> dict[str, Any]:
    """Inside, a document has enums and tuples, and shares parts between its entries."""
    return dict(json.loads(json.dumps(document)))
