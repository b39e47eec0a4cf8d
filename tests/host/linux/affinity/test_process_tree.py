from corelot.host.linux import procfs
from corelot.host.linux.affinity import process_tree
from corelot.host.linux.procfs import Stat


def test_a_session_id_that_is_used_again_does_not_make_a_stranger_ours(monkeypatch):
    """A stand-in for /proc, since a pid cannot be made to come back."""
    table = {}
    monkeypatch.setattr(procfs, "pids", lambda: set(table))
    monkeypatch.setattr(procfs, "stat", table.get)

    def born(pid, parent, session):
        table[pid] = Stat(pid, "S", parent, session, 1, len(table) + pid, 0)
        return table[pid].identity

    def members():
        known.refresh()
        return [member.pid for member in known.members("db.0")]

    known = process_tree.ProcessTrees()
    known.track("db.0", born(9_000_100, 1, 9_000_100), has_descendants=False)
    born(9_000_200, 9_000_100, 9_000_200)
    assert members() == [9_000_100, 9_000_200]
    del table[9_000_200]
    assert members() == [9_000_100]
    born(9_000_201, 1, 9_000_200)
    assert members() == [9_000_100]
