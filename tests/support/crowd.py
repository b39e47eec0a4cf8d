"""Many `corelot run` at once, as forks of one interpreter that has done the imports.

    python -m tests.support.crowd COUNT [FLAG]... -- COMMAND...

It prints their pids on one line, and then each pid with its exit status as it ends.
"""

import os
import sys

import corelot.cli.commands.run  # noqa: F401
from corelot.cli.main import execute

count, *arguments = sys.argv[1:]
wait, go = os.pipe()
pids = []
for _ in range(int(count)):
    if not (pid := os.fork()):
        os.close(go)
        os.dup2(2, 1)
        os.read(wait, 1)
        os._exit(execute(["run", *arguments]))
    pids.append(pid)
print(*pids, flush=True)
os.close(go)
for _ in pids:
    pid, status = os.wait()
    print(pid, os.waitstatus_to_exitcode(status), flush=True)
