"""The commands that talk to a terminal."""

import os
import re
import select
from contextlib import contextmanager

from tests.support.live import eventually, is_alive, shell


@contextmanager
def terminal(corelot, *words):
    """Give a command a terminal of 80 by 24. Yield it, and functions to type and to look."""
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    corelot.env = {n: v for n, v in corelot.env.items() if n not in ("COLUMNS", "LINES")} | {
        "TERM": "xterm"
    }
    written = bytearray()

    def screen():
        while select.select([ours], [], [], 0.05)[0]:
            written.extend(os.read(ours, 1 << 16))
        last = written.decode(errors="replace").rpartition("\x1b[H")[2]
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", last)

    try:
        with corelot.start(*words, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            try:
                yield process, lambda keys: os.write(ours, keys), screen
            finally:
                process.kill()
    finally:
        os.close(ours)
        os.close(theirs)


def test_top_fits_puts_trouble_first_scrolls_and_quits(affinity):
    affinity.send({"name": "web", "replicas": 24}, {"name": "broken", "command": shell("exit 1")})
    affinity.until("broken.0", state="backoff")
    with terminal(affinity, "top", "--interval=60") as (process, press, screen):
        lines = eventually(screen, lambda text: "q quits" in text).splitlines()
        assert (len(lines), max(map(len, lines))) == (24, 80)
        assert ("broken.0" in lines[3], "1 in trouble, 24 running" in lines[-1]) == (True, True)
        assert "web.23" not in screen()
        press(b"\x1b[F")
        eventually(screen, lambda text: "web.23" in text)
        press(b"q")
        eventually(lambda: (screen(), process.poll())[1] == 0)
    shown = affinity("status", "broken").stdout
    assert ("exited with status 1" in shown, "web" in shown) == (True, False)


def test_down_asks_before_it_stops_a_service(affinity):
    pid = affinity.send({"name": "web"})["placed"]["web.0"]["pid"]
    for answer, status in ((b"\n", 1), (b"y\n", 0)):
        with terminal(affinity, "down") as (process, press, screen):
            eventually(screen, lambda text: "This stops web.0" in text)
            press(answer)
            assert (process.wait(), is_alive(pid)) == (status, bool(status))
