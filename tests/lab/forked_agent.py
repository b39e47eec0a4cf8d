"""Start an agent as a fork of the tests. Under emulation, its imports would take seconds."""

import logging
import multiprocessing
import os
import sys

from corelot.agent.daemon import serve
from corelot.formats.config.apply_request import read_apply_request
from corelot.model.errors import CorelotError


def fork_agent(home, sections, uid, cgroup):
    """Return once it serves, or raise the error with which it refused to."""
    context = multiprocessing.get_context("fork")
    answers, to_parent = context.Pipe(duplex=False)
    with answers:
        with to_parent:
            arguments = home, read_apply_request(sections), uid, cgroup, to_parent
            context.Process(target=_become_agent, args=arguments, daemon=True).start()
        if isinstance(answer := answers.recv(), CorelotError):
            raise answer


def _become_agent(home, apply_request, uid, cgroup, to_parent):
    os.setsid()
    if cgroup:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    os.setgid(uid)
    os.setuid(uid)
    home.prepare()
    sys.stderr = home.agent_log.open("a", buffering=1)
    logging.root.handlers.clear()  # They are pytest's.
    try:
        serve(home, apply_request, ready=to_parent.send)
    except CorelotError as error:
        to_parent.send(error)
