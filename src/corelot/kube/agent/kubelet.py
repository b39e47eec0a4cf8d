"""Whether the kubelet pins containers itself."""

import json
from pathlib import Path

from corelot.model.errors import CorelotError

_MANAGERS = {"cpu_manager_state": "cpuManagerPolicy", "memory_manager_state": "memoryManagerPolicy"}


def conflicting_policy(folder: Path) -> str:
    """Return why the agent must leave cpusets to the kubelet, if it must."""
    for file, setting in _MANAGERS.items():
        try:
            policy = str(json.loads((folder / file).read_bytes())["policyName"])
        except FileNotFoundError:
            if file == "cpu_manager_state":
                cause = f"there is no {folder / file}, so the kubelet's CPU policy is not known"
                raise CorelotError(f"{cause}; name its folder with --kubelet-dir") from None
        except OSError as error:
            raise CorelotError(f"cannot read {folder / file}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError):
            raise CorelotError(f"{folder / file} names no policy") from None
        else:
            if policy.lower() != "none":
                return f"the kubelet's {setting} is {policy}, and it would undo the agent's cpusets"
    return ""
