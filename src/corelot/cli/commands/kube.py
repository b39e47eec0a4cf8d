"""`corelot kube extender`, `scheduler` and `manifests`."""

import asyncio
import gc
import re
import sys
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from corelot.cli.output import OK, JsonFlag, Kubeconfig, Repeated, complain, print_json
from corelot.daemon.logging import log_to_standard_error
from corelot.formats.config.settings import read_address
from corelot.formats.text import fields
from corelot.kube.manifests.parts import EXTENDER_ADDRESS
from corelot.model.errors import InputError
from corelot.model.settings import AuctionConfig, StrategyName
from corelot.model.version import __version__

_NAMESPACE = "kube-system"
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # The cache is large, lasts, and has no cycles.
_LABEL = re.compile(r"((?:[a-z0-9.-]{1,253}/)?[A-Za-z0-9][\w.-]{0,62})=([\w.-]{0,63})", re.ASCII)
_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def extender(
    *,
    kubeconfig: Kubeconfig = None,
    listen: str = EXTENDER_ADDRESS,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    client_ca: Path | None = None,
    metrics: str | None = None,
) -> int:
    """Give kube-scheduler exact NUMA fit, until TERM or Ctrl-C.

    Run one beside each kube-scheduler. `corelot kube manifests` prints the configuration for that.

    For example:

      corelot kube extender --kubeconfig ~/.kube/config

    Parameters
    ----------
    listen
        HOST:PORT; 127.0.0.1:9465 by default. Off loopback it takes the next three.
    tls_cert
        Its own certificate, in PEM.
    tls_key
        The key for that.
    client_ca
        Only clients with a certificate from this authority are served.
    metrics
        Also serve /metrics and /healthz on this port of loopback, or on HOST:PORT.
    """
    address, files = fields.under("--listen", read_address, listen), (tls_cert, tls_key, client_ca)
    monitored = fields.under("--metrics", read_address, metrics) if metrics else None
    if not all(files) and (any(files) or not _is_loopback(address[0])):
        raise InputError(
            "whoever reaches the extender can bind pods; "
            "give all of --tls-cert, --tls-key and --client-ca, or none and listen on loopback"
        )
    from corelot.kube.extender.server import client_tls, serve

    tls = client_tls(tls_cert, tls_key, client_ca) if tls_cert and tls_key and client_ca else None
    log_to_standard_error()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    asyncio.run(serve(kubeconfig, address, tls, monitored))
    return OK


def scheduler(
    *,
    kubeconfig: Kubeconfig = None,
    node_selector: Repeated = None,
    strategy: str = "spread",
    tsc_labels: bool = False,
    namespace: str = _NAMESPACE,
    lease: str = "15s",
    metrics: str | None = None,
) -> int:
    """Place batches of pods that have `schedulerName: corelot`, until TERM or Ctrl-C.

    Several may run; one leads. It evicts only reclaimed pods.

    For example:

      corelot kube scheduler --kubeconfig ~/.kube/config --node-selector pool=trial

    Parameters
    ----------
    node_selector
        KEY=VALUE: use only the nodes with this label. Repeatable.
    strategy
        spread (the default) or pack.
    tsc_labels
        Keep KubeVirt's labels for TSC rates. Not beside KubeVirt's own controller.
    namespace
        Where its Lease is; kube-system by default.
    lease
        How long the others wait for a silent leader; 15s by default.
    metrics
        Serve /metrics, /healthz and /livez on this port of loopback, or on HOST:PORT.
    """
    config = AuctionConfig(
        strategy=fields.under("--strategy", fields.choice(StrategyName), strategy)
    )
    if not 1 <= (seconds := fields.under("--lease", fields.seconds, lease)) <= 3600:
        raise InputError("--lease: give between 1s and 1h")
    address = fields.under("--metrics", read_address, metrics) if metrics else None
    selector, namespace = read_selector("--node-selector", node_selector), _checked(namespace)
    from corelot.kube.scheduler.daemon import serve
    from corelot.kube.scheduler.scheduler import SchedulerOptions

    log_to_standard_error()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    options = SchedulerOptions(config, selector, tsc_labels)
    asyncio.run(serve(kubeconfig, options, namespace, seconds, address))
    return OK


def manifests(
    *,
    image: str = f"corelot:{__version__}",
    windows_image: str | None = None,
    namespace: str = _NAMESPACE,
    node_selector: Repeated = None,
    namespace_selector: Repeated = None,
    kube_scheduler: str | None = None,
    advisor: str | None = None,
    observe: bool = False,
    tsc_labels: bool = False,
    crds: Repeated = None,
    json: JsonFlag = False,
) -> int:
    """Print what `kubectl apply` needs to run the agents, the extender and the batch scheduler.

    For example:

      corelot kube manifests --image IMAGE --crds topology | kubectl apply -f -
      corelot kube manifests --image IMAGE --node-selector pool=trial --observe

    Parameters
    ----------
    image
        Built from the Dockerfile, and pushed where the nodes can pull it.
    windows_image
        Built from Dockerfile.windows. With it, Windows nodes get an agent too.
    namespace
        It must exist; kube-system by default.
    node_selector
        KEY=VALUE: keep the agents and the scheduler to the nodes with this label. Repeatable.
    namespace_selector
        KEY=VALUE: agents pin only the pods of namespaces with this label. Repeatable.
    kube_scheduler
        An image of kube-scheduler to run with the extender, if you cannot configure your own.
    advisor
        The socket of Katalyst's advisor on each Linux node, if that is to size the pools.
    observe
        Agents decide and report, but change nothing.
    tsc_labels
        The scheduler keeps KubeVirt's labels for TSC rates.
    crds
        Add another project's CRDs: topology, for the schedulers, or power. Repeatable.
    """
    if observe and tsc_labels:
        raise InputError(
            "--tsc-labels changes nodes, and --observe is to change nothing; choose one"
        )
    import yaml

    from corelot.kube.manifests.agent import agent_objects
    from corelot.kube.manifests.agent_pods import read_socket
    from corelot.kube.manifests.crds import foreign_crds
    from corelot.kube.manifests.extender import extender_objects
    from corelot.kube.manifests.scheduler import scheduler_objects

    selector, image = (
        read_selector("--node-selector", node_selector),
        fields.under("--image", fields.word, image),
    )
    namespace, named = _checked(namespace), [n for each in crds or () for n in each.split(",")]
    namespaces = read_selector("--namespace-selector", namespace_selector)
    second = fields.under("--kube-scheduler", fields.word, kube_scheduler) if kube_scheduler else ""
    windows = fields.under("--windows-image", fields.word, windows_image) if windows_image else ""
    if windows and "kubernetes.io/os" in selector:
        raise InputError("--node-selector kubernetes.io/os contradicts --windows-image; drop one")
    objects = [
        *fields.under("--crds", foreign_crds, named),
        *scheduler_objects(
            namespace=namespace, image=image, node_selector=selector, tsc_labels=tsc_labels
        ),
        *extender_objects(namespace=namespace, image=image, kube_scheduler=second),
        *agent_objects(
            namespace=namespace,
            image=image,
            node_selector=selector,
            namespace_selector=namespaces,
            observe=observe,
            windows_image=windows,
            advisor="" if advisor is None else fields.under("--advisor", read_socket, advisor),
        ),
    ]
    if namespace != _NAMESPACE:
        complain(
            "the agents are privileged; where PodSecurity is enforced, run "
            f"`kubectl label namespace {namespace} pod-security.kubernetes.io/enforce=privileged`"
        )
    if "topology" not in named:
        complain(
            "scheduling needs the NodeResourceTopology CRD; if it is missing, add --crds topology"
        )
    if json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
        return OK

    class WithoutAliases(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    yaml.dump_all(objects, sys.stdout, WithoutAliases, sort_keys=False, explicit_start=True)
    return OK


def read_selector(flag: str, written: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in (pair for listed in written or () for pair in listed.split(",")):
        label = _LABEL.fullmatch(each)
        if not label or label[1] in found:
            raise InputError(f"{flag} {each[:60]!r}: write a label as KEY=VALUE, and each key once")
        found[label[1]] = label[2]
    return found


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _checked(namespace: str) -> str:
    if not _DNS_LABEL.fullmatch(namespace):
        raise InputError(f"--namespace {namespace[:70]!r}: write small letters, digits and dashes")
    return namespace
