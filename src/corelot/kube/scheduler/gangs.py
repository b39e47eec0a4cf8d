"""Which pods of a gang are to be placed together now. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Set

from corelot.formats.kubernetes.index import Key
from corelot.formats.kubernetes.pods.gang import GANG_SIZE, POD_GROUP, Gang
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.kube.client.api import Object
from corelot.kube.scheduler.cache import Cache

POD_GROUPS = (
    "/apis/scheduling.x-k8s.io/v1alpha1/podgroups",
    "/apis/scheduling.volcano.sh/v1beta1/podgroups",
)


class Gangs:
    """The members and the size of each gang."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._members: defaultdict[Key, set[str]] = defaultdict(set)
        self._gang_of: dict[str, Key] = {}
        self._groups: dict[str, Key] = {}
        self._sizes: dict[Key, int] = {}
        self._succeeded: dict[str, tuple[Key, Key | None]] = {}
        self._successes: Counter[tuple[Key, Key | None]] = Counter()
        """By gang and owner, since the next Job may use the same PodGroup."""

    def take_pod(self, uid: str, pod: Pod | None) -> Set[Key]:
        """Return the gangs that this concerns."""
        concerned = set()
        if key := self._gang_of.pop(uid, None):
            concerned.add(key)
            self._members[key].remove(uid)
            if not self._members[key]:
                del self._members[key]
        if pod and pod.gang and not (pod.terminating or pod.finished):
            concerned.add(key := pod.gang.key)
            self._gang_of[uid] = key
            self._members[key].add(uid)
        return concerned

    def take_succeeded(self, uid: str, pod: Pod | None) -> Set[Key]:
        """They still count, or a Job's last pods would wait for ever."""
        if old := self._succeeded.pop(uid, None):
            self._successes -= Counter([old])
        if not (pod and pod.gang and pod.owner and pod.phase == "Succeeded"):
            return set()
        self._succeeded[uid] = pod.gang.key, pod.owner
        self._successes[pod.gang.key, pod.owner] += 1
        return {pod.gang.key}

    def take_group(self, uid: str, value: Object | None) -> Key:
        if value:
            metadata, least = value["metadata"], str(value.get("spec", {}).get("minMember", ""))
            key = self._groups[uid] = Key(POD_GROUP, metadata["namespace"], metadata["name"])
            self._sizes[key] = max(int(least), 1) if least.isdecimal() else 1
        elif (key := self._groups.pop(uid)) not in self._groups.values():
            del self._sizes[key]
        return key

    def waiting(self, key: Key) -> list[Pod]:
        """Return them with the oldest first."""
        uids = filter(self._cache.is_waiting, self._members.get(key, ()))
        return sorted(map(self._cache.pods.__getitem__, uids), key=lambda p: (p.created, p.ref))

    def missing(self, gang: Gang) -> int:
        """Return how many more of its pods must have a node before any may be bound."""
        members = self._members.get(gang.key, ())
        owners = {self._cache.pods[uid].owner for uid in members}
        succeeded = sum(self._successes[gang.key, owner] for owner in owners)
        return max(self._size(gang) - sum(map(self._cache.is_placed, members)) - succeeded, 0)

    def objection(self, gang: Gang, waiting: int) -> str:
        """Say why it cannot be auctioned yet."""
        if not (size := self._size(gang)):
            absent = f"there is no PodGroup {gang.key.name}; create it, or " * (
                gang.key.kind == POD_GROUP
            )
            return f"{absent}give the size of its gang in the annotation {GANG_SIZE}"
        if (lacking := self.missing(gang) - waiting) > 0:
            return f"only {size - lacking} pods of its gang of {size} are there"
        return ""

    def _size(self, gang: Gang) -> int:
        return self._sizes.get(gang.key) or gang.size
