"""Which nodes a workload may go to, however much room they have."""

from enum import StrEnum

from msgspec import Struct

NO_SCHEDULE, NO_EXECUTE, PREFER_NO_SCHEDULE = "NoSchedule", "NoExecute", "PreferNoSchedule"


class OperatingSystem(StrEnum):
    """What a node runs."""

    LINUX = "linux"
    WINDOWS = "windows"


class Taint(Struct, frozen=True, omit_defaults=True):
    """It keeps off all work that does not tolerate it. Those in our own files are only a key."""

    key: str
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        value = f"={self.value}" if self.value else ""
        return self.key + value + (f":{self.effect}" if self.effect else "")


CORDON = Taint("node.kubernetes.io/unschedulable", "", NO_SCHEDULE)


class Toleration(Struct, frozen=True, omit_defaults=True):
    """An empty key or effect, or a value of None, stands for any."""

    key: str
    value: str | None = None
    effect: str = ""

    def covers(self, taint: Taint) -> bool:
        is_hard = self.effect != PREFER_NO_SCHEDULE
        return (
            self.key in ("", taint.key)
            and self.value in (None, taint.value)
            and (self.effect in ("", taint.effect) or (is_hard and not taint.effect))
        )


class Operator(StrEnum):
    """How a requirement compares a label, as in Kubernetes."""

    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"
    GT = "Gt"
    LT = "Lt"


class Requirement(Struct, frozen=True, omit_defaults=True):
    """One expression of a selector."""

    key: str | None
    """A label, or None for the node's name."""
    operator: Operator
    values: tuple[str, ...] = ()

    def holds_for(self, found: str | None) -> bool:
        match self.operator:
            case Operator.IN | Operator.NOT_IN:
                return (found in self.values) == (self.operator is Operator.IN)
            case Operator.EXISTS | Operator.DOES_NOT_EXIST:
                return (found is not None) == (self.operator is Operator.EXISTS)
        try:
            [bound] = map(int, self.values)
            number = int(found or "")
            return number > bound if self.operator is Operator.GT else number < bound
        except ValueError:
            return False

    def __str__(self) -> str:
        listed = f" {','.join(self.values)}" if self.values else ""
        return f"{self.key or 'name'} {self.operator}{listed}"


NodeTerms = tuple[tuple[Requirement, ...], ...]
"""All of one term must hold. An empty term matches no node."""


class NodeConstraints(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """What a workload asks of a node's attributes. Each field has a node filter."""

    selector: tuple[tuple[str, str], ...] = ()
    terms: NodeTerms | None = None
    """Required node affinity."""
    volumes: tuple[NodeTerms, ...] = ()
    """From where each of its volumes can be reached."""
    agent: bool = False
    """Whether it is of no use where nobody pins it."""
    tolerations: tuple[Toleration, ...] = ()
    os: OperatingSystem | None = None
    invtsc: bool = False
    """A VM that cannot start without a fixed TSC rate."""
    tsc_hz: int | None = None
    unsupported: tuple[str, ...] = ()
    """Hard constraints that corelot cannot evaluate. With any, the work is placed nowhere."""
