"""Measure the proxy's CPU time for one request on each route, at the usual size and at ten times it.

    python -m scripts.benchmarks.proxy_routes [--requests 40]

The usual request has 400 words of passages, and its reply has 100 words, streamed one word an event. The usual
embeddings request has 8 texts, with 1,536 dimensions each, and the usual model list has 100 models. The upstream is a
stub. Each route is timed once without scoring, and once with the exact judge, which needs no model.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from typing import Any

import httpx2
import psutil

from scripts.benchmarks.proxy import run_stub_server, start_process
from scripts.common import print_table

WORDS = ["refund", "delivery", "kettle", "warranty", "account", "takes", "covers", "within", "the", "five", "days"]
SCREENED_PATHS = ("/chat/completions", "/responses", "/messages")


def generate_text(word_count: int) -> str:
    return " ".join(f"{' '.join(random.choices(WORDS, k=10)).capitalize()}." for _ in range(word_count // 10))


def build_reply(path: str, scale: int) -> dict[str, Any]:
    text = generate_text(100 * scale)
    match path:
        case "/chat/completions":
            return {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
        case "/responses":
            output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
            return {"id": f"resp_{random.random()}", "status": "completed", "output": output}
        case "/messages":
            return {"type": "message", "content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
        case "/embeddings":
            return {"data": [{"embedding": [random.random() for _ in range(1536)]}] * 8 * scale}
    return {"data": [{"id": f"model-{index}", "object": "model"} for index in range(100 * scale)]}


def build_chunks(path: str, scale: int) -> Iterator[dict[str, Any]]:
    reply = build_reply(path, scale)
    if path == "/chat/completions":
        words = reply["choices"][0]["message"]["content"].split()
        yield from ({"choices": [{"delta": {"content": f"{word} "}}]} for word in words)
        yield {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    elif path == "/responses":
        words = reply["output"][0]["content"][0]["text"].split()
        yield from ({"type": "response.output_text.delta", "delta": f"{word} "} for word in words)
        yield {"type": "response.completed", "response": reply}
    else:
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        for word in reply["content"][0]["text"].split():
            yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": f"{word} "}}
        yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


async def handle_upstream_request(scope: Any, receive: Any, send: Any) -> None:
    content, has_more = b"", True
    while has_more:
        message = await receive()
        content, has_more = content + message["body"], message["more_body"]
    body, path = json.loads(content or "{}"), scope["path"].removeprefix("/v1")
    scale = body.get("scale") or int(scope["query_string"].partition(b"=")[2] or 1)
    content_type = b"text/event-stream" if body.get("stream") else b"application/json"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]})
    for chunk in build_chunks(path, scale) if body.get("stream") else ():
        await send({"type": "http.response.body", "body": f"data: {json.dumps(chunk)}\n\n".encode(), "more_body": True})
    reply = b"" if body.get("stream") else json.dumps(build_reply(path, scale)).encode()
    await send({"type": "http.response.body", "body": reply})


def build_request(path: str, is_stream: bool, scale: int) -> dict[str, Any]:
    passages = [generate_text(100) for _ in range(4 * scale)]
    if path == "/embeddings":
        return {"scale": scale, "input": passages * 2}
    messages = [{"role": "user", "content": f"<context>{' '.join(passages)}</context> What is covered?"}]
    return {
        "model": "m",
        "scale": scale,
        "stream": is_stream,
        "input" if path == "/responses" else "messages": messages,
    }


def measure_cpu_ms(port: int, path: str, is_stream: bool, scale: int, request_count: int) -> float:
    def send_request() -> None:
        if path == "/models":
            response = client.get(path, params={"limit": scale})
        else:
            response = client.post(path, json=build_request(path, is_stream, scale))
        assert response.status_code == 200, response.text
        assert '"unscored"' not in response.text or "not among those" in response.text, response.text[-300:]

    [proxy] = (child for child in psutil.Process().children() if "serve" in child.cmdline())
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=120) as client:
        send_request()
        start_time = sum(proxy.cpu_times()[:2])
        for _ in range(request_count):
            send_request()
        return 1000 * (sum(proxy.cpu_times()[:2]) - start_time) / request_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--run-upstream", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_upstream:
        run_stub_server(handle_upstream_request)
        return
    routes = [(path, is_stream) for path in SCREENED_PATHS for is_stream in (False, True)]
    table = {
        route: [route[0] + ", stream" * route[1]] for route in [*routes, ("/embeddings", False), ("/models", False)]
    }
    with start_process(*sys.orig_argv[1:], "--run-upstream") as upstream:
        command = f"-m consensus serve --port 0 --model m --cluster exact --base-url http://127.0.0.1:{upstream}/v1"
        for scoring_options in (["--shadow", "0"], []):
            with start_process(*command.split(), "--methods", "context_support", *scoring_options) as port:
                for route, row in table.items():
                    is_timed = bool(scoring_options) or route in routes
                    row += [
                        measure_cpu_ms(port, *route, scale, options.requests) if is_timed else "-" for scale in (1, 10)
                    ]
    print_table(["CPU ms", "unscored", "10x", "scored", "10x"], list(table.values()))


if __name__ == "__main__":
    main()
