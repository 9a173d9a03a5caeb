"""A process that kills the descendants of a local raylet when the driver exits, even by SIGKILL.

The kernel kills Ray's raylet with the driver. The raylet's agents and workers have to detect that themselves, and the
agents then block on a report to the dead GCS server.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil  # type: ignore[import-untyped]

_POLL_SECONDS = 0.5


@contextmanager
def reap_ray_processes() -> Iterator[None]:
    """Kill the descendants of this process's raylet on leaving the context, or when this process dies."""
    command = [sys.executable, "-P", __file__, str(os.getpid())]
    # Use a new session, so that a signal to the driver's process group does not reach it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


def _find_raylet_descendants(driver: psutil.Process) -> set[psutil.Process]:
    descendants = set()
    with suppress(psutil.Error):
        for child in driver.children():
            with suppress(psutil.Error):
                if child.name() == "raylet":
                    descendants.update(child.children(recursive=True))
    return descendants


def _run_reaper(driver: psutil.Process) -> None:
    """Kill the raylet's descendants once stdin closes. They are recorded earlier, since orphans are reparented."""
    stdin_reader = threading.Thread(target=sys.stdin.read)
    stdin_reader.start()
    descendants: set[psutil.Process] = set()
    while stdin_reader.is_alive():
        descendants = set(filter(psutil.Process.is_running, descendants)) | _find_raylet_descendants(driver)
        stdin_reader.join(_POLL_SECONDS)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()  # psutil first checks that the pid has not been reused.


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _run_reaper(psutil.Process(int(sys.argv[1])))
