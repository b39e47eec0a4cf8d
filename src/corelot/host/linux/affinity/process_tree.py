"""Which processes descend from which workload, where there is no cgroup to say so."""

import os

from corelot.host.enforcer import ProcessId
from corelot.host.environment import TREE_VARIABLE, tree_mark
from corelot.host.linux import procfs, pseudofs

_MOST_LOOKS = 50


class ProcessTrees:
    """A process belongs where its parent or its session does, or where its environment says.

    Each process is judged once, when it is first seen, so looking again costs little.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._owners: dict[int, str] = {}
        self._trees: dict[str, dict[int, ProcessId]] = {}
        self._sessions: dict[int, str] = {}
        self._session_of: dict[int, int] = {}
        self._first_sessions: dict[str, int] = {}
        self._marks: dict[str, str] = {}

    def track(self, name: str, root: ProcessId, *, has_descendants: bool) -> None:
        self.forget(name)
        self._trees[name] = {}
        self._marks[tree_mark(root)] = name
        if has_descendants:
            self._seen = set(self._owners)
        if found := procfs.stat_of(root):
            self._drop(root.pid)
            self._seen.add(root.pid)
            self._first_sessions[name] = found.session
            self._add(name, found)

    def forget(self, name: str) -> None:
        for pid in list(self._trees.get(name, ())):
            self._drop(pid)
        self._trees.pop(name, None)
        self._first_sessions.pop(name, None)
        self._sessions = {key: owner for key, owner in self._sessions.items() if owner != name}
        self._marks = {key: owner for key, owner in self._marks.items() if owner != name}

    def refresh(self) -> bool:
        """Tell whether any process is new that is in a tree, or that ended too soon to say."""
        present = procfs.pids()
        for pid in self._seen - present:
            self._drop(pid)
        born, self._seen = present - self._seen, present
        new = [found for pid in born if (found := procfs.stat(pid))]
        for found in sorted(new, key=lambda each: (each.started, each.pid)):  # Parents first.
            # A new process with this pid means that the old session of that id has ended.
            self._sessions.pop(found.pid, None)
            owner = self._owners.get(found.parent) or self._sessions.get(found.session)
            environment = "" if owner else pseudofs.read_or_empty(f"/proc/{found.pid}/environ")
            if owner := owner or self._marks.get(_mark_in(environment)):
                self._add(owner, found)
            elif environment:
                born.remove(found.pid)
        # The id of a session without members can come back as a stranger's.
        for session in self._sessions.keys() - set(self._session_of.values()):
            del self._sessions[session]
        return bool(born)

    def find(self, name: str) -> list[procfs.Stat]:
        """Return the living processes of a tree now.

        One that forks and ends during a look hides its child, so it takes a calm look to see none.
        """
        self.refresh()
        for _ in range(_MOST_LOOKS):
            if (living := self.members(name)) or not self.refresh():
                break
        return living

    def members(self, name: str) -> list[procfs.Stat]:
        """Return the living processes of a tree, as of the last refresh."""
        living = []
        for process in list(self._trees.get(name, {}).values()):
            found = procfs.stat_of(process)
            if found is None:
                self._drop(process.pid)
                self._seen.discard(process.pid)
            elif not found.ended:
                self._add(name, found)  # It may have begun a session since.
                living.append(found)
        return living

    def pids(self, name: str) -> list[int]:
        """Return the pids of a tree as of the last refresh, without a look at any of them."""
        return list(self._trees.get(name, ()))

    def owns_session(self, name: str, member: procfs.Stat) -> bool:
        """Tell whether the workload began a member's session, and not the user at a terminal."""
        first = self._first_sessions.get(name)
        if first is None or member.session == first:
            return self._sessions.get(member.session) == name
        return True  # A process can leave a session only for a new one.

    def _add(self, name: str, found: procfs.Stat) -> None:
        if found.pid == os.getpid():  # A workload may have started this agent.
            return
        self._owners[found.pid], self._session_of[found.pid] = name, found.session
        self._trees[name][found.pid] = found.identity
        if found.session == found.pid:
            self._sessions[found.session] = name

    def _drop(self, pid: int) -> None:
        if owner := self._owners.pop(pid, None):
            del self._trees[owner][pid], self._session_of[pid]


def _mark_in(environment: str) -> str:
    return f"\0{environment}".partition(f"\0{TREE_VARIABLE}=")[2].partition("\0")[0]
