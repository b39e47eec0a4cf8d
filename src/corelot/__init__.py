"""corelot puts each workload on the right CPUs.

The names in `__all__` are public, and docs/api.md describes them. The subpackages are private.
"""

from corelot.model.errors import CorelotError, InputError
from corelot.model.version import __version__

__all__ = ["CorelotError", "InputError", "__version__", "cpu_ids", "plan", "topology"]

TYPE_CHECKING = False  # The shim imports this module, and typing would add to its memory.
if TYPE_CHECKING:
    from corelot.library.public import cpu_ids, plan, topology
else:

    def __getattr__(name: str) -> object:
        """Load the planner on first use, since every command imports this module."""
        if name not in __all__:
            raise AttributeError(f"module 'corelot' has no attribute {name!r}")
        from corelot.library import public

        return getattr(public, name)

    def __dir__() -> list[str]:
        return list(__all__)
