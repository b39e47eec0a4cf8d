"""The first steps of the manual, typed into a shell as they stand."""

import hashlib
import re
import shlex
import subprocess

from tests.support.live import corelot_as, cpus_of
from tests.support.needs import REPOSITORY


def test_getting_started(two_cpus):
    page = (REPOSITORY / "docs/getting-started.md").read_text()
    steps = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    with corelot_as() as corelot:
        [workloads] = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
        (corelot.folder / "workloads.yaml").write_text(workloads)
        script = f'corelot() {{ {shlex.join(corelot.argv())} "$@"; }}\n{steps}'
        printed = subprocess.check_output(
            ["sh", "-ec", script], env=corelot.env, cwd=corelot.folder, text=True
        )
    assert re.search(r"I have CPU \d+\n", printed)
    assert re.search(r"db has CPU \d+\n", printed)
    assert re.search(r"web\.0 +running +share", printed)
    assert printed.endswith("stopped batch.0\nstopped db.0\nstopped web.0\n")


def test_the_example_of_a_web_server_beside_batch_work(affinity):
    written = (REPOSITORY / "examples/web-and-batch.yaml").read_text()
    brief = written.replace("8000", "0").replace("4G", "0")  # Any free port, and nothing to hash.
    affinity("apply", "-", input=brief)
    affinity.until("checksum.1", state="succeeded")
    assert affinity("logs", "checksum.1").stdout == f"{hashlib.sha256().hexdigest()}  -\n"
    assert cpus_of(affinity.until("web.0", state="running")["pid"]) in affinity.pair
