"""The life of one instance, as values. These are stored, so fields and members keep their names."""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.placement import Placement
from corelot.auction.types import PendingInstance
from corelot.host.enforcer import NOBODY, ProcessId
from corelot.model.backoff import Backoff
from corelot.model.workload import Workload, WorkloadType

_RESTART, _AFTER_EVICTION = Backoff(0.25, 60.0), Backoff(10.0, 600.0)
STABLE_SECONDS = 30.0  # A service that ran this long starts its back-off anew.


class Phase(StrEnum):
    """Where an instance is in its life."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    BACKOFF = "backoff"
    INACTIVE = "inactive"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    GONE = "gone"


FINISHED = frozenset({Phase.SUCCEEDED, Phase.FAILED, Phase.LOST, Phase.GONE})


class Change(StrEnum):
    """What `apply` means for one instance."""

    CREATED = "created"
    UNCHANGED = "unchanged"
    UPDATED = "updated"
    RESTARTED = "restarted"
    REMOVED = "removed"
    PENDING = "pending"
    SUPERSEDED = "superseded"
    ROLLED_BACK = "rolled_back"


class Problem(StrEnum):
    """What corelot has failed to do for an instance. Its message gives the cause."""

    NOT_STARTED = "not_started"
    NOT_ENFORCED = "not_enforced"


class StopReason(StrEnum):
    """Why a process is being stopped."""

    REMOVE = "remove"
    UPDATE = "update"
    SHUTDOWN = "shutdown"
    """The host is shutting down, and it is to start again at boot."""
    TIMEOUT = "timeout"
    EVICT = "evict"
    EVICT_AT_ONCE = "evict_at_once"
    """Stored state may have it. It means the same as `EVICT`."""


EVICTIONS = frozenset({StopReason.EVICT, StopReason.EVICT_AT_ONCE})


class Exit(Struct, frozen=True):
    """How the processes of an instance ended."""

    status: int | None
    seconds: float = 0.0
    ran: bool = True
    """False when it ended before it ran its command."""
    problem: str = ""
    """Why its command could not be started."""
    log_tail: str = ""
    cause: str = ""
    """What its status alone does not tell, as in "was killed by the OOM killer"."""


class Revision(Struct, frozen=True, omit_defaults=True):
    """What an instance was before a rollout, so that it can be rolled back."""

    workload: Workload | None = None
    """None if the rollout created the instance."""
    inherited: dict[str, str] = {}


class Instance(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One replica of a workload, with its process and its history."""

    workload: Workload
    """What is in effect. Its one index is this instance's."""
    update: Workload | None = None
    """What was applied since, and waits for room or for the process to stop."""
    phase: Phase = Phase.QUEUED
    process: ProcessId | None = None
    ending: StopReason | None = None
    attached: bool = False
    """Its process is a `corelot run`, and it is forgotten when its tree has ended."""
    restarts: int = 0
    failures: int = 0
    """Quick exits in a row."""
    exit_status: int | None = None
    message: str = ""
    problem: Problem | None = None
    last_exit: str = ""
    """The `cause` of its last exit, which would else be forgotten when it restarts."""
    inherited: dict[str, str] = {}
    """The PATH and the locale of the command that applied it."""
    ran_on: Placement | None = None
    ramping: bool = False
    evictions: int = 0
    evicted_for: str = ""
    """The reason for the last one."""
    held: bool = False
    """It is queued after an eviction, and not to be placed yet."""
    tsc_hz: int | None = None
    """The rate that a VM was last started at."""
    vcpus: tuple[tuple[int, ...], ...] = ()
    """The thread ids of a pinned VM's vCPUs, guest core by guest core."""
    migrated: bool = False
    """Its guest has moved away, so to start it here again would make two of it."""
    pod: str = ""
    """The uid of the Kubernetes pod that it is. The kubelet starts and stops its processes."""
    unmanaged: bool = False
    """It is a pod that did not ask for corelot, and is never taken for a runaway."""
    previous: Revision | None = None
    """It is kept until the rollout has reached all replicas."""
    unready: bool = False
    """It has to show that it works before the next replica restarts."""
    restart_due: bool = False
    """`corelot restart` has asked for it, so even an `update` that is the same takes one."""
    rollout_error: str = ""
    """Why the last rollout of its workload failed."""
    rejected: Workload | None = None
    """What that rollout was to bring, if it was rolled back."""
    deadline_from: float | None = None
    """When a task's timeout began to count, on the monotonic clock."""
    adoptee: ProcessId | None = None
    """The process that had the workload's `pid` when that was applied."""
    found_unit: str = ""
    """The systemd unit that holds just the process or the container that it has adopted."""

    @property
    def name(self) -> str:
        workload = self.workload
        return workload.name if self.pod else workload.instance_name(workload.indices[0])

    @property
    def unit(self) -> str:
        return self.workload.launch.unit or self.found_unit

    @property
    def is_adopted(self) -> bool:
        """Whether its workload names a process, a container or a domain."""
        return bool(self.workload.launch.pid or self.workload.launch.container_or_domain)

    @property
    def is_external(self) -> bool:
        return self.workload.launch.is_external

    @property
    def has_processes(self) -> bool:
        """A pod may have some from its admission on, and none of them is its main one."""
        return self.phase is not Phase.QUEUED if self.pod else self.process is not None

    @property
    def own_process(self) -> ProcessId | None:
        """Its process, unless something else starts and stops that."""
        return None if self.pod or self.is_external else self.process

    @property
    def tracked_process(self) -> ProcessId | None:
        """Its process, if that is in the agent's own cgroups or process trees."""
        is_elsewhere = self.pod or self.unit or self.workload.launch.container_or_domain
        return None if is_elsewhere else self.process

    @property
    def item(self) -> PendingInstance:
        return PendingInstance(self.name, self.workload, self.workload.indices[0])

    @property
    def wanted(self) -> Workload:
        return self.update or self.workload

    @property
    def backoff_seconds(self) -> float:
        return _RESTART.after(self.failures)

    @property
    def hold_seconds(self) -> float:
        return _AFTER_EVICTION.after(self.evictions)

    def anew(self, workload: Workload) -> "Instance":
        """Return it queued, with nothing of its runs but what the user is to see of them."""
        return Instance(
            workload=workload,
            inherited=self.inherited,
            last_exit=self.last_exit,
            previous=self.previous,
            rollout_error=self.rollout_error,
            rejected=self.rejected,
            adoptee=self.adoptee,
        )

    def started(self, process: ProcessId, *, ramping: bool = False) -> "Instance":
        restarts = self.restarts + (self.phase is Phase.BACKOFF)
        return replace(
            self, phase=Phase.STARTING, process=process, restarts=restarts, ramping=ramping
        )

    def running(self) -> "Instance":
        return replace(self, phase=Phase.RUNNING, message="", problem=None, migrated=False)

    def inactive(self, message: str) -> "Instance":
        """Return it with a unit that does not run, and is confined for when it does."""
        return replace(self, phase=Phase.INACTIVE, process=NOBODY, ramping=False, message=message)

    def ended(self, how: Exit) -> "Instance | None":
        """Return what becomes of it when its tree is gone, or None if it is to be forgotten."""
        if self.attached or self.ending is StopReason.REMOVE:
            return None
        idle = replace(
            self,
            process=None,
            ending=None,
            ramping=False,
            vcpus=(),
            last_exit=how.cause,
            deadline_from=None,
            found_unit="",
        )
        if self.ending in EVICTIONS:
            return replace(idle, workload=self.wanted, update=None, phase=Phase.QUEUED, held=True)
        has_left = self.ending is StopReason.SHUTDOWN and self.migrated
        is_late = self.ending is StopReason.TIMEOUT
        if (self.ending and not has_left and not is_late) or not how.ran:
            return replace(idle, phase=Phase.STARTING)
        message = _message(how, is_late=is_late)
        problem = Problem.NOT_STARTED if how.problem else None
        idle = replace(idle, exit_status=how.status, message=message, problem=problem)
        if self.workload.type is WorkloadType.SERVICE or self.is_adopted:
            failures = 1 if how.seconds >= STABLE_SECONDS else self.failures + 1
            return replace(idle, phase=Phase.BACKOFF, failures=failures)
        if how.problem or how.status or is_late:
            if self.failures < self.workload.retries:
                return replace(idle, phase=Phase.BACKOFF, failures=self.failures + 1)
            return replace(idle, phase=Phase.FAILED)
        if how.status is None:
            return replace(idle, phase=Phase.LOST)
        return replace(idle, phase=Phase.SUCCEEDED, message=how.cause and message)


def _message(how: Exit, *, is_late: bool) -> str:
    if is_late:
        message = "it ran past its timeout, and " + (how.cause or "was stopped")
    elif how.problem or how.cause:
        message = how.problem or f"it {how.cause}"
    elif how.status is None:
        message = "it ended with nobody to see it, so its exit status is unknown"
    else:
        message = f"exited with status {how.status}"
    if how.log_tail and how.log_tail.removeprefix("corelot: ") not in message:
        message += f"; its log ends: {how.log_tail}"
    return message
