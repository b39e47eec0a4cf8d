"""Where the agent of a node finds what it works with."""

from dataclasses import dataclass, field
from pathlib import Path

from corelot.model.selectors import Labels

RELEASE = "/v1/release"
"""The route on the agent's socket."""
CRI_PIPE = r"\\.\pipe\containerd-containerd"


@dataclass(frozen=True, kw_only=True)
class NodeAgentOptions:
    """What the flags of `corelot kube agent` say."""

    node: str
    kubeconfig: Path | None
    nri_socket: Path
    kubelet_dir: Path
    cri_pipe: str = CRI_PIPE
    advisor: Path | None = None
    observe: bool = False
    namespace_selector: Labels = field(default_factory=dict)
    root: Path = Path("/")
    """The folder that holds sys/ and proc/."""

    @property
    def node_path(self) -> str:
        return f"/api/v1/nodes/{self.node}"

    @property
    def pod_resources_socket(self) -> Path:
        return self.kubelet_dir / "pod-resources/kubelet.sock"

    @property
    def own_pods(self) -> str:
        """A field selector."""
        return f"spec.nodeName={self.node}"
