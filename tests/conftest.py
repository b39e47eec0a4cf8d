import json
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run, so a failure is never a matter of luck. To search further:
# HYPOTHESIS_PROFILE=search make test
_patient = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("repeatable", derandomize=True, **_patient)
settings.register_profile("search", derandomize=False, max_examples=3000, **_patient)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "repeatable"))


@pytest.fixture(scope="session", autouse=True)
def _own_neighbours():
    """Or the agents of tests that run side by side would make way for each other."""
    with tempfile.TemporaryDirectory(prefix="corelot-claims-") as folder:
        os.chmod(folder, 0o1777)
        os.environ["CORELOT_CLAIMS"] = folder
        os.environ["CORELOT_ISOLATE_HOST"] = "false"  # Only a guest is ever fenced.
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process. Arguments that are not text are written to a file first."""
    monkeypatch.setenv("CORELOT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        from corelot.cli.main import execute

        words = []
        for number, argument in enumerate(arguments):
            if isinstance(argument, dict):
                (tmp_path / f"{number}.json").write_text(json.dumps(argument, indent=1))
            words.append(f"{number}.json" if isinstance(argument, dict) else str(argument))
        found = execute(words)
        printed = capsys.readouterr()
        assert status in (None, found), printed
        return printed

    return run


@pytest.fixture
def plan(cli):
    return lambda *arguments, status=0: json.loads(
        cli("plan", *arguments, "--json", status=status).out
    )
