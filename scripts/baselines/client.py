"""Client for the baseline worker, which runs in a subprocess because it requires an older transformers."""

import json
import subprocess
from pathlib import Path
from typing import Any, Self


class BaselineClient:
    def __init__(self, python: str) -> None:
        command = [python, str(Path(__file__).with_name("worker.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def call_function(self, function: str, **arguments: Any) -> Any:
        print(json.dumps([function, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())
