"""An OpenAI-compatible stub server on loopback, with options that reproduce real servers' behavior."""

import json
import math
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from consensus.backends.openai import DIVERSITY_PROBE

WORDS = {"Paris": 0.5, "Lyon": 0.2, "True": 0.15, "False": 0.05, " true": 0.05, "Nice": 0.05}


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, **quirks):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.quirks, self.bodies, self.active_count, self.max_active_count = quirks, [], 0, 0
        self.lock, self.requests = threading.Lock(), []
        self.diversity_probes = []
        self.released = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def handle_error(self, *_):
        """Ignore errors from clients that disconnect."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def build_response(self, body, key):
        quirks, text = self.quirks, body["messages"][-1]["content"]
        is_scripted = text != DIVERSITY_PROBE or quirks.get("scripts_diversity_probe")
        if is_scripted and (scripted := quirks.get("script", lambda _: None)(body)):
            return scripted
        if quirks.get("key") and key != f"Bearer {quirks['key']}":
            return 401, f"Incorrect API key provided: {key}"
        if body["model"] == "unknown":
            return 404, "The model `unknown` does not exist."
        if quirks.get("echoes") and quirks["echoes"] in text:
            return 400, f"Cannot take {quirks['url']} with {key} and {body.get('api_key')}"
        for name in quirks.get("refuses", ()):
            if name in body:
                return 400, f"Unsupported parameter: '{name}'"
        if body.get("n", 1) > quirks.get("max_n", math.inf):
            return 400, "n_cmpl cannot be greater than the number of slots"
        if len(text) > 5000:
            return 400, f"This model's maximum context length is 1000 tokens, not {len(text) // 5}"
        if quirks.get("throttle", 0) > 0:
            quirks["throttle"] -= 1
            return 429, "Slow down"
        if quirks.get("fails_on") and quirks["fails_on"] in text:
            return 500, "Internal error"
        count = 1 if quirks.get("ignores_n") else body.get("n", 1)
        seeds = [body.get("seed", 0) + (0 if quirks.get("shares_seed") else index) for index in range(count)]
        if text == DIVERSITY_PROBE:
            return 200, [{"message": {"content": f"word{seed} " * 10}, "finish_reason": "stop"} for seed in seeds]
        return 200, [self._build_choice(body, seed) for seed in seeds]

    def _build_choice(self, body, seed):
        weights = [probability ** (1 / max(body.get("temperature", 1), 0.01)) for probability in WORDS.values()]
        [word] = random.Random(seed).choices(list(WORDS), weights)
        logprob = -9999.0 if self.quirks.get("placeholder") == word else math.log(WORDS[word])
        top = [{"token": token, "logprob": math.log(probability)} for token, probability in WORDS.items()]
        tokens = [{"token": word, "logprob": logprob, "top_logprobs": top}, {"token": "<|im_end|>", "logprob": -0.5}]
        logprobs = {"content": tokens} if body.get("logprobs") and not self.quirks.get("no_logprobs") else None
        return {"message": {"content": word}, "finish_reason": "stop", "logprobs": logprobs}


def _encode_events(completion, is_truncated):
    """Encode the first choice as server-sent events, one character per chunk."""
    message = completion["choices"][0]["message"]
    deltas = [{"role": "assistant"}, *({"content": character} for character in message["content"] or "")]
    for call in message.get("tool_calls", ()):
        parts = [
            {"name": call["function"]["name"]},
            *({"arguments": character} for character in call["function"]["arguments"]),
        ]
        deltas += [{"tool_calls": [{"index": 0, "function": part}]} for part in parts]
    choices = [{"index": 0, "delta": delta} for delta in deltas] + [{"index": 0, "delta": {}, "finish_reason": "stop"}]
    chunks = [{"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]} for choice in choices]
    lines = [f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks]
    return "".join(lines[:3] if is_truncated else [": ping\n\n", *lines, "data: [DONE]\n\n"]).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            if body["messages"][-1]["content"] == DIVERSITY_PROBE:
                server.diversity_probes.append(body)
            else:
                server.bodies.append(body)
                server.requests.append((self.path, self.headers))
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
            is_dead = len(server.bodies) > server.quirks.get("dies_after", math.inf)
            status, reply = server.build_response(body, self.headers["Authorization"])
        time.sleep(server.quirks.get("delay", 0))
        if server.quirks.get("stalls", lambda _: False)(body):
            server.released.wait(20)
        with server.lock:
            server.active_count -= 1
        if is_dead or server.quirks.get("drops", "\0") in body["messages"][-1]["content"]:
            return
        if status != 200:
            response = {"error": {"message": reply}} if isinstance(reply, str) else reply
        else:
            usage = {"prompt_tokens": 20, "completion_tokens": 2 * len(reply)} | server.quirks.get("usage", {})
            response = {"id": "chatcmpl-1", "object": "chat.completion", "choices": reply, "usage": usage}
        is_stream = status == 200 and body.get("stream")
        payload = (
            _encode_events(response, server.quirks.get("breaks_off")) if is_stream else json.dumps(response).encode()
        )
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
