"""`corelot plan`."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from corelot.auction.whatif.plan import Plan, PlanInput
from corelot.cli.load_files import read_files
from corelot.cli.output import (
    FAILED,
    OK,
    File,
    JsonFlag,
    Kubeconfig,
    Repeated,
    complain,
    print_json,
)
from corelot.cli.views import terminal
from corelot.cli.views.cluster import cluster_view, explanation_view
from corelot.cli.views.machine import machine_view
from corelot.cli.views.power import profiles_view, warnings_in
from corelot.cli.views.terminal import stage
from corelot.cli.views.vms import print_libvirt, stranded_in
from corelot.formats.report.entries import Json
from corelot.formats.report.plan import explanation, instance_called, plan_document
from corelot.formats.report.plan_page import write_page
from corelot.formats.report.vms import check_vm
from corelot.formats.text.documents import Document
from corelot.library.planning import plan_input_from, timed_plan
from corelot.model.errors import InputError
from corelot.model.quantity import MIB

_LONG_TO_READ, _LONG_TO_PLACE = 2 * MIB, 5000


def plan(
    *files: File,
    cluster: bool = False,
    kubeconfig: Kubeconfig = None,
    explain: str | None = None,
    drain: Repeated = None,
    html: Path | None = None,
    libvirt: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Show where workloads would run, on one machine or thousands. Changes nothing.

    It reads corelot's files and Kubernetes objects. With no nodes in them, it plans for this
    machine as if it were empty. The exit status is 1 if something finds no place.

    For example:

      corelot plan workloads.yaml
      corelot plan nodes.yaml workloads.yaml --explain db.1
      corelot plan nodes.yaml workloads.yaml --drain zone-b --html plan.html
      corelot plan hosts.yaml vms.yaml --drain host-3 --libvirt guest.0
      corelot plan --cluster new-deployment.yaml

    Parameters
    ----------
    cluster
        Read a live Kubernetes cluster, before any files.
    explain
        Say why this instance went where it did, or why no node takes it.
    drain
        Empty this node or zone, and place its work again. Repeatable.
    html
        Also write the plan to this file, as one self-contained page.
    libvirt
        Print this VM's pins and TSC rate as libvirt XML, in place of the plan.
    """
    if not files and not cluster:
        raise InputError("name a FILE, or use --cluster. See `corelot plan --help`.")
    if kubeconfig and not cluster:
        raise InputError("--kubeconfig is for --cluster; add that")
    if html and any(html.resolve() == Path(each).resolve() for each in files):
        raise InputError(f"--html {html} would overwrite an input; name another file")
    with _without_collection():
        given = read_plan(files, drain or (), _live(kubeconfig) if cluster else None)
        instance = None if explain is None else instance_called(explain, given, "--explain")
        vm = None if libvirt is None else instance_called(libvirt, given, "--libvirt")
        if vm:
            check_vm(vm, given)
        result, seconds = _place(given)
        document = plan_document(result, seconds)
        if instance:
            document["explain"] = explanation(instance, result)
        if vm:
            document["libvirt"] = _libvirt(vm, result)
        if html:
            write_page(html, result, document)
        _print(result, document, json)
    return FAILED if document["unplaced"] else OK


def read_plan(
    files: Sequence[str], drain: Sequence[str] = (), live: list[Document] | None = None
) -> PlanInput:
    size = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    with stage("reading", long=size > _LONG_TO_READ):
        given, notes = plan_input_from(read_files(files), drain, live)
    for note in notes:
        complain(note)
    return given


def _live(kubeconfig: Path | None) -> list[Document]:
    from corelot.kube.client.dump import FOR_PLAN, read_cluster

    documents, notes = read_cluster(kubeconfig, FOR_PLAN)
    for note in notes:
        complain(note)
    return documents


def _libvirt(name: str, result: Plan) -> Json:
    from corelot.formats.report.libvirt_xml import domain_xml  # It loads the XML writer.

    node = next((node for node in result.nodes if name in node.placements), None)
    xml = node and domain_xml(name, result.plan_input.item(name).workload, node)
    return {"instance": name, "node": node and node.node_info.name, "xml": xml}


def _place(given: PlanInput) -> tuple[Plan, float]:
    items, nodes = len(given.items), len(given.node_infos)
    with stage(f"placing {items:,} instances on {nodes:,} nodes", long=items > _LONG_TO_PLACE):
        return timed_plan(given)


def _print(result: Plan, document: Json, json: bool) -> None:
    for warning in (*warnings_in(document), *stranded_in(document)):
        complain(warning)
    if json:
        print_json(document)
    elif "libvirt" in document:
        print_libvirt(document)
    elif "explain" in document:
        terminal.show(explanation_view(document["explain"], document["stats"]["strategy"]))
    elif len(result.nodes) == 1 and "drain" not in document:
        topology = result.nodes[0].node_state.topology
        terminal.show(machine_view(document, topology), *profiles_view(document))
    else:
        terminal.show(cluster_view(document), *profiles_view(document))


@contextmanager
def _without_collection() -> Iterator[None]:
    """A plan makes millions of objects and frees few, so looking for cycles only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
