"""Tests on a real Ray cluster, which the executor starts on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import MOCK_OPTIONS, REPOSITORY_ROOT, read_jsonl

pytest.importorskip("ray")

# A sitecustomize module for the actors: item 70 kills its engine once, and item 151 its actor on every attempt.
FAULT_INJECTION_SCRIPT = """
import os, pathlib, sys
if any("default_worker" in word for word in sys.orig_argv):
    from consensus import MockBackend
    from consensus.core.errors import BackendDeadError
    generate, flag = MockBackend.generate, pathlib.Path(os.environ["CRASH_MARKER"])

    def generate_or_crash(self, requests, temperature):
        questions = [request.prompt.question.question for request in requests]
        (flag.parent / f"worker-{os.getpid()}").touch()
        if "What is item 70?" in questions and not flag.exists():
            flag.touch()
            raise BackendDeadError("the engine has stopped")
        if "What is item 151?" in questions:
            os._exit(1)
        return generate(self, requests, temperature)

    MockBackend.generate = generate_or_crash
if "--workers" in sys.orig_argv:
    from consensus import MockBackend
    MockBackend.batches_continuously = True  # Puts several batches in flight in each actor.
"""


def test_workers_match_single_process_despite_crashes(run_cli, questions_factory, tmp_path):
    questions_factory(200)
    run_cli(f"score questions.jsonl -o expected.jsonl {MOCK_OPTIONS}")
    run_cli(f"score questions.jsonl -o out.jsonl --limit 30 {MOCK_OPTIONS}")
    Path("sitecustomize.py").write_text(FAULT_INJECTION_SCRIPT)
    python_path = os.pathsep.join([str(tmp_path), str(REPOSITORY_ROOT)])
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "consensus",
            *f"score questions.jsonl -o out.jsonl --workers 2 --batch-size 10 {MOCK_OPTIONS}".split(),
        ],
        env=os.environ | {"PYTHONPATH": python_path, "CRASH_MARKER": str(tmp_path / "killed")},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "30 from an earlier run" in result.stderr
    assert Path("killed").exists()
    assert len(list(Path().glob("worker-*"))) > 2
    differing = [a for a, b in zip(read_jsonl("out.jsonl"), read_jsonl("expected.jsonl"), strict=True) if a != b]
    assert [(row["id"], "died each time" in row["error"]) for row in differing] == [("q151", True)]


def test_workers_import_custom_score_and_judge(run_cli, questions_factory):
    questions_factory(40)
    Path("own.py").write_text(
        "def size(e):\n    return len(e.answer)\n\ndef alike(q, a, b):\n    return a[0] == b[0]\n"
    )
    command = "score questions.jsonl --backend mock --methods own:size --cluster own:alike --batch-size 10 -o"
    for options in ("one.jsonl", "two.jsonl --workers 2"):
        subprocess.run([Path(sys.executable).with_name("consensus"), *f"{command} {options}".split()], check=True)
    assert read_jsonl("two.jsonl") == read_jsonl("one.jsonl")
    assert all(row["confidence_by"]["size"] == len(row["answer"]) for row in read_jsonl("two.jsonl"))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_killed_driver_leaves_no_ray_processes(run_cli, questions_factory):
    command = f"score {questions_factory(4000)} -o out.jsonl --workers 2 --batch-size 20 {MOCK_OPTIONS}"
    with psutil.Popen([sys.executable, "-m", "consensus", *command.split()]) as driver:
        while driver.poll() is None and not any(Path().glob("out.jsonl.journal/*.rows")):
            time.sleep(0.05)
        descendants = driver.children(recursive=True)
        names = [process.name() for process in descendants]
        driver.kill()
    deadline = time.monotonic() + 5
    while (survivors := list(filter(is_alive, descendants))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in survivors:
        process.kill()
    assert ("raylet" in names, survivors) == (True, [])


ENVIRONMENT_SCRIPT = """
import json, os, pathlib, psutil
from consensus.jobs.ray_executor import RayExecutor
from consensus.pipeline.model_pool import ResourceRequirements

def get_variables():
    return {name: value for name, value in os.environ.items() if name == "HOME" or name.startswith("RAY_")}

state = {"before": get_variables()}
with RayExecutor({"backend": "mock", "cluster": "exact"}, 1).open_session(ResourceRequirements()):
    state["driver_home"] = os.environ.get("HOME")
    [gcs] = [child for child in psutil.Process().children() if child.name() == "gcs_server"]
    state["has_bootstrap_config"] = pathlib.Path(gcs.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
print(json.dumps(state | {"after": get_variables()}))
"""


def test_local_cluster_restores_host_environment():
    environment = os.environ | {"RAY_BACKEND_LOG_LEVEL": "error"}
    state = json.loads(subprocess.check_output([sys.executable, "-c", ENVIRONMENT_SCRIPT], env=environment))
    assert state["after"] == state["before"]
    assert state["driver_home"] == os.environ.get("HOME")
    assert state["has_bootstrap_config"]  # Without it, Ray queries cloud metadata addresses.
