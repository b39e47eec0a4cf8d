import os
import signal
import subprocess
import sys

import pytest

from corelot.host.linux import procfs
from tests.support.live import eventually

# The child blocks before its exec, and so keeps the parent waiting in vfork.
IN_VFORK = """
import os, sys
os.posix_spawn("/bin/sh", ["sh"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, sys.argv[1], 0, 0)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_process_that_was_stopped_in_vfork_counts_as_stopped(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with subprocess.Popen([sys.executable, "-c", IN_VFORK, fifo]) as parent:
        tree = eventually(lambda: procfs.descendants(parent.pid), lambda pids: len(pids) == 2)
        try:
            assert not procfs.is_stopped(procfs.identify(parent.pid))
            parent.send_signal(signal.SIGSTOP)
            assert procfs.is_stopped(procfs.identify(parent.pid))
        finally:
            for pid in tree:
                os.kill(pid, signal.SIGKILL)
