"""A service takes its room from real reclaimed processes."""

from tests.support.live import eventually

SAVING = "trap 'sleep 0.5; echo saved >$0/saved; exit' TERM; : >$0/up; while :; do sleep 0.1; done"


def start_batch(corelot, folder, settings, **keys):
    job = {"name": "job", "qos": "reclaimed", "command": ["sh", "-c", SAVING, str(folder)], **keys}
    corelot.apply(job, agent={**corelot.settings, **settings})
    eventually((folder / "up").exists)


def test_apply_waits_for_the_victim_and_reports_the_service_as_running(affinity, tmp_path):
    start_batch(affinity, tmp_path, {"memory": "4Gi"}, memory="3Gi")
    status = affinity.apply({"name": "db", "memory": "2Gi"})
    assert (status["placed"]["db.0"]["state"], (tmp_path / "saved").exists()) == ("running", True)
    assert "db.0 needs the room" in affinity.status()["unplaced"]["job.0"]["message"]


def test_an_evicted_task_gets_its_signal_when_every_cpu_is_dedicated(cgroups, tmp_path):
    start_batch(cgroups, tmp_path, {"evict_after": "1s"}, type="task")
    cgroups.apply({"name": "db", "qos": "dedicated", "cpu": 2})
    eventually((tmp_path / "saved").exists)


def test_run_and_a_resize_wait_for_their_victims_too(affinity, tmp_path):
    start_batch(affinity, tmp_path, {"memory": "4Gi"}, memory="3Gi")
    affinity("run", "--memory", "2Gi", "--", "test", "-e", str(tmp_path / "saved"))
    eventually(lambda: not affinity.status()["placed"])
    (tmp_path / "up").unlink()
    pid = affinity.apply({"name": "db", "memory": "1Gi"})["placed"]["db.0"]["pid"]
    start_batch(affinity, tmp_path, {"memory": "4Gi"}, name="other", memory="3Gi")
    db = affinity.apply({"name": "db", "memory": "2Gi"})["placed"]["db.0"]
    assert (db["pid"], "pending" in db) == (pid, False)
    assert "other.0" in affinity.status()["unplaced"]


def test_a_typo_evicts_nothing(affinity, tmp_path):
    start_batch(affinity, tmp_path, {"memory": "4Gi"}, memory="3Gi")
    affinity("run", "--memory", "2Gi", "--", "absent", status=127)
    affinity.kill_agent()
    typo = {"name": "db", "memory": "2Gi", "command": ["absent"]}
    assert (
        "cannot run" in affinity("apply", affinity.write(typo, agent={"slots": 1}), status=2).stderr
    )
    assert affinity.send({"name": "web"})["unplaced"] == {}
    assert not (tmp_path / "saved").exists()
