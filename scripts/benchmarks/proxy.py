"""Measure the proxy's added latency, and the effect of stalled requests on the others.

    python -m scripts.benchmarks.proxy [--clients 200] [--seconds 20] [--delay 1]

The upstream is a stub that responds after --delay seconds, and --cluster is exact, so that only the proxy is timed.
Stalled requests are sent in addition to the others, so that the base load is constant.
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from statistics import median, quantiles
from typing import Any

import uvicorn

from consensus import Estimator
from scripts.common import print_table

REQUEST_COUNTER = count()


async def handle_upstream_request(scope: Any, receive: Any, send: Any) -> None:
    body = json.loads((await receive())["body"])
    text = body["messages"][-1]["content"]
    if "stall" not in text or ("early" in text) == ("n" in body):
        await asyncio.sleep(float(text.split()[-1]) if text[-1].isdigit() else 0)
    else:
        await receive()  # Block until the client disconnects.
    choices = [{"message": {"content": random.choice(["Oslo", "Bergen"])}} for _ in range(body.get("n", 1))]
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps({"choices": choices}).encode()})


def run_stub_server(app: Any) -> None:
    """Serve an ASGI application on a free port, which is printed for `start_process`."""
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(2048)
    print(f"serving on :{listener.getsockname()[1]}", file=sys.stderr)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off")).run([listener])


@contextmanager
def start_process(*arguments: str) -> Iterator[int]:
    """Start a Python server process and yield its port."""
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield int(next(line for line in process.stderr if line.startswith("serving on")).rpartition(":")[2])
        finally:
            process.kill()


def build_messages(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Where is {next(REQUEST_COUNTER)}? {text}"}]


async def measure_latencies(
    port: int, text: str, deadline: float, stalls: set[asyncio.Task[Any]] | None = None
) -> list[float]:
    """Return one client's latencies. It uses raw sockets, since an HTTP library would use as much CPU as the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    latencies = []
    while not latencies or time.perf_counter() < deadline:
        if stalls is not None and random.random() < 1 / 9:
            stalls.add(
                asyncio.create_task(measure_latencies(port, f"stall {random.choice(['early', 'late'])} {text}", 0))
            )
        body, start_time = json.dumps({"model": "m", "messages": build_messages(text)}).encode(), time.perf_counter()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(body)
        writer.write(head + body)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = headers.partition(b"content-length: ")[2].split()[:1]
        reply = await (reader.readexactly(int(length[0])) if length else reader.readuntil(b"0\r\n\r\n"))
        latencies.append(time.perf_counter() - start_time)
        assert "stall" in text or (b" 200 " in headers and b"unscored" not in reply), reply
    writer.close()
    return latencies


async def run_load_test(port: int, options: argparse.Namespace, is_stalling: bool) -> list[float]:
    deadline, stalls = time.perf_counter() + options.seconds, set() if is_stalling else None

    async def run_client() -> list[float]:
        await asyncio.sleep(random.random() * 2 * options.delay)
        return await measure_latencies(port, str(options.delay), deadline, stalls)

    latencies = await asyncio.gather(*(run_client() for _ in range(options.clients)))
    return [latency for client_latencies in latencies for latency in client_latencies]


def measure_overhead(upstream: int, proxy: int) -> list[object]:
    estimator = Estimator("m", base_url=f"http://127.0.0.1:{upstream}/v1", cluster="exact", answer_is="model")
    scoring = []
    for _ in range(300):
        start_time = time.perf_counter()
        estimator.score({"messages": build_messages("0"), "answer": "Oslo"})
        scoring.append(time.perf_counter() - start_time)
    direct, proxied = (
        median(asyncio.run(measure_latencies(port, "0", time.perf_counter() + 3))) for port in (upstream, proxy)
    )
    return [1000 * seconds for seconds in (direct, median(scoring), proxied, proxied - direct - median(scoring))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--delay", type=float, default=1)
    parser.add_argument("--run-upstream", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_upstream:
        run_stub_server(handle_upstream_request)
        return
    with start_process(*sys.orig_argv[1:], "--run-upstream") as upstream:
        command = f"-m consensus serve --port 0 --model m --cluster exact --base-url http://127.0.0.1:{upstream}/v1"
        with start_process(*command.split(), "--timeout", "10") as proxy:
            print_table(
                ["ms: the server", "scoring", "through the proxy", "added"], [measure_overhead(upstream, proxy)]
            )
            table = []
            for is_stalling in (False, True):
                latencies = asyncio.run(run_load_test(proxy, options, is_stalling))
                table.append(
                    [
                        "one in ten" if is_stalling else "none",
                        len(latencies),
                        median(latencies),
                        quantiles(latencies, n=20)[-1],
                    ]
                )
            print_table(["stalled", "requests", "median, s", "95th percentile"], table)


if __name__ == "__main__":
    main()
