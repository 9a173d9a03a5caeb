"""Ending the processes that a library starts when this process ends, including by SIGKILL."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from consensus.core.errors import summarize_error

_SHUTDOWN_TIMEOUT_SECONDS = 5
_MAX_MESSAGE_LENGTH = 1000
"""Short enough for a pipe's buffer, so that sending never blocks."""
_patch_lock = threading.RLock()  # A forked child inherits it locked, and acquires it again.


@contextmanager
def bind_children_to_parent() -> Iterator[None]:
    """Make each `multiprocessing` process that this thread creates in the block exit when this process does.

    vLLM stops its engine process only from a finalizer, which no signal runs, and has no hook for that process's
    target. `PR_SET_PDEATHSIG` would fire when the creating thread ends, and exists only on Linux.

    Raises:
        ChildProcessError: If the block fails after a child has failed. It has the child's message, which vLLM only
            logs, in place of "see root cause above".
    """
    thread_id = threading.get_ident()
    error_reader, error_writer = multiprocessing.Pipe(duplex=False)
    with _patch_lock, error_reader, error_writer:
        original_init = BaseProcess.__init__

        def initialize(process: BaseProcess, group: None = None, target: Any = None, *args: Any, **kwargs: Any) -> None:
            if target is not None and threading.get_ident() == thread_id:
                target = partial(_run_until_parent_exits, target, error_writer)
            original_init(process, group, target, *args, **kwargs)

        BaseProcess.__init__ = initialize  # type: ignore[assignment, method-assign]
        try:
            yield
        except Exception as error:
            if error_reader.poll():
                raise ChildProcessError(error_reader.recv()) from error
            raise
        finally:
            BaseProcess.__init__ = original_init  # type: ignore[method-assign]


def _run_until_parent_exits(
    target: Callable[..., object], error_writer: Connection, /, *args: Any, **kwargs: Any
) -> None:
    threading.Thread(target=_exit_after_parent, name="parent-monitor", daemon=True).start()
    try:
        with bind_children_to_parent():  # vLLM's workers check for their parent only between steps.
            target(*args, **kwargs)
    except Exception as error:
        with suppress(OSError):  # The parent reads only until its block exits.
            error_writer.send(summarize_error(error)[:_MAX_MESSAGE_LENGTH])
        raise


def _exit_after_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])  # `parent.join()` imports this here, which races with a fork in the main thread.
    os.kill(os.getpid(), signal.SIGTERM)  # Lets the process stop its workers and release shared memory.
    time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)
