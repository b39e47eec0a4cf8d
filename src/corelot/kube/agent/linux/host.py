"""A Linux node as a `NodeHost`."""

from corelot.agent.features.interference import InterferenceFeature, latency_features
from corelot.agent.features.power import PowerFeature
from corelot.agent.home import Home
from corelot.agent.store.state_store import Store
from corelot.daemon.problems import Problems
from corelot.host.linux import procfs
from corelot.host.linux.machine import LiveMachine
from corelot.host.linux.power.files import CPUS
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.host import Features, ListPods
from corelot.kube.agent.linux.cgroups import PodCgroups
from corelot.kube.agent.linux.enforcer import CgroupPodEnforcer
from corelot.kube.agent.linux.nri.plugin import NriPlugin
from corelot.kube.agent.linux.pod_limits import PodLimitsFeature
from corelot.kube.agent.linux.unpin import unpin
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.model.selectors import Labels


class LinuxNode:
    """It has cgroups, clocks, and a runtime with NRI."""

    def __init__(self, options: NodeAgentOptions) -> None:
        self._options, self._cgroups = options, PodCgroups(options.root)
        self.cache, self.machine = NodeCache(options.namespace_selector), LiveMachine(options.root)
        self.enforcer = CgroupPodEnforcer(self._cgroups, self.cache)

    def features(self, home: Home, store: Store, *, observe: bool) -> Features:
        root, boot = self._options.root, procfs.boot_id()
        features = [
            PowerFeature(
                store,
                boot,
                str(root / CPUS.lstrip("/")),
                observe=observe,
                pod_labels=self._pod_labels,
            ),
            PodLimitsFeature(store, boot, observe=observe),
            *latency_features(home, store, boot, observe=observe, root=root),
        ]
        for feature in features:  # No pause or cap may wait for the API server.
            if isinstance(feature, PodLimitsFeature | InterferenceFeature):
                feature.restore()
        return features

    def _pod_labels(self) -> dict[str, Labels]:
        return {uid: pod.template.labels for uid, pod in self.cache.pods.items()}

    def runtime(self, pods: PodController, problems: Problems) -> NriPlugin:
        return NriPlugin(self.cache, pods, self.enforcer, problems, self._options)

    async def unpin(self, list_pods: ListPods, unpinned: list[str]) -> None:
        await unpin(self._cgroups, self._options.nri_socket, self.cache, list_pods, unpinned)
