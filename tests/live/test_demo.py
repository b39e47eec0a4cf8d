import os
import re
import subprocess
import sys

from tests.support.needs import REPOSITORY


def test_the_demo_measures_each_phase_and_asks_why(two_cpus):
    """Its phases are too short here for a trial, which tests/lab has."""
    printed = subprocess.run(
        [sys.executable, REPOSITORY / "examples/demo/demo.py"],
        env={**os.environ, "DEMO_SECONDS": "0.2"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert re.search(r"alone +[0-9.]+ ms\n +batch at the lowest weights +[0-9.]+ ms", printed)
    assert re.search(r"under corelot, from .* ms +[1-9][0-9]* MiB/s", printed)
    assert re.search(r"\$ corelot why db\ndb\.0 .*\nLatency: .*, target ", printed)
