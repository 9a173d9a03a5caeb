import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from consensus.core.child_processes import bind_children_to_parent

PROGRAM = """
import multiprocessing, os, signal, sys, threading, time
from consensus.core import child_processes

def run_worker(ignores_sigterm):
    child_processes._SHUTDOWN_TIMEOUT_SECONDS = 0.1
    if ignores_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.3)
    print(os.getpid(), flush=True)
    time.sleep(120)

def run_engine():
    context = multiprocessing.get_context(sys.argv[1])
    context.Process(target=run_worker, kwargs={"ignores_sigterm": sys.argv[1] == "fork"}).start()
    time.sleep(120)

def start_engine():
    with child_processes.bind_children_to_parent():
        multiprocessing.get_context(sys.argv[1]).Process(target=run_engine).start()

if __name__ == "__main__":
    threading.Thread(target=start_engine).start()
    time.sleep(120)
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_descendants_exit_with_process_not_thread(tmp_path, start_method, signal_number):
    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen([sys.executable, tmp_path / "program.py", start_method], stdout=subprocess.PIPE) as parent:
        worker_pid = int(parent.stdout.readline())
        parent.send_signal(signal_number)
        try:
            parent.communicate(timeout=20)  # Each descendant holds the pipe open until it exits.
        except subprocess.TimeoutExpired:
            os.kill(worker_pid, signal.SIGKILL)
            raise
    assert parent.returncode == -signal_number


def test_failure_reports_the_childs_root_cause():
    def start_engine():
        with bind_children_to_parent():
            (process := multiprocessing.get_context("spawn").Process(target=int, args=("many",))).start()
            process.join()
            raise RuntimeError("Engine core initialization failed. See root cause above.")

    with pytest.raises(ChildProcessError, match="invalid literal for int"):
        start_engine()
