"""Adds the Responses, Anthropic Messages, embeddings and models routes to the stub server.

The payloads follow the types of the `openai` and `anthropic` packages. The quirk `reply` is the text of each reply, or
a function from the request body to the text; `tool_call` adds a call; `edit_events` may alter a stream's chunks.
"""

import json

from fake_server import FakeServer

USAGE = {"input_tokens": 20, "output_tokens": 2}
TOOL_ARGUMENTS = '{"to": 1}'


def build_response(text, tool_name, response_id):
    part = {"type": "output_text", "text": text, "annotations": []}
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": f"Maybe {text}"}]},
        {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]},
    ]
    if tool_name:
        call = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": tool_name, "arguments": TOOL_ARGUMENTS}
        items.append(call)
    usage = USAGE | {"total_tokens": 22}
    fields = {"object": "response", "created_at": 1, "model": "m", "status": "completed", "error": None, "usage": usage}
    return {"id": response_id, **fields, "output": items}


def build_response_events(response):
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        started_item = item | ({"content": []} if item["type"] == "message" else {})
        yield {"type": "response.output_item.added", "output_index": index, "item": started_item}
        for part in item.get("content", ()):
            position = {"item_id": item["id"], "output_index": index, "content_index": 0}
            yield {"type": "response.content_part.added", **position, "part": part | {"text": ""}}
            for character in part["text"]:
                yield {"type": "response.output_text.delta", **position, "delta": character, "logprobs": []}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}


def build_message(text, tool_name, message_id):
    blocks = [{"type": "thinking", "thinking": f"Maybe {text}", "signature": "s"}, {"type": "text", "text": text}]
    if tool_name:
        blocks.append({"type": "tool_use", "id": "t1", "name": tool_name, "input": json.loads(TOOL_ARGUMENTS)})
    fields = {"type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn", "usage": USAGE}
    return {"id": message_id, **fields, "content": blocks}


def build_message_events(message):
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty_fields, delta_type, key, text = {"input": {}}, "input_json_delta", "partial_json", TOOL_ARGUMENTS
        else:
            key = block["type"]
            empty_fields, delta_type, text = {key: ""}, f"{key}_delta", block[key]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
        yield {"type": "ping"}
        for character in text:
            yield {"type": "content_block_delta", "index": index, "delta": {"type": delta_type, key: character}}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}}
    yield {"type": "message_stop"}


BUILDERS = {
    "/v1/responses": (build_response, build_response_events),
    "/v1/messages": (build_message, build_message_events),
}
EMBEDDINGS = {"object": "list", "model": "e", "data": [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]}
MODELS = {"object": "list", "data": [{"id": "m", "object": "model"}]}


class MultiApiServer(FakeServer):
    def __init__(self, **quirks):
        super().__init__(**quirks)
        self.last_payload = None
        self.RequestHandlerClass = type("Handler", (_MultiApiHandler, self.RequestHandlerClass), {})


class _MultiApiHandler:
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self._send_payload(200, "application/json", json.dumps(MODELS))

    def do_POST(self):
        if self.path.endswith("/chat/completions"):
            return super().do_POST()
        server, quirks = self.server, self.server.quirks
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        server.requests.append((self.path, self.headers))
        if "error" in quirks:
            return self._send_payload(quirks["error"][0], "application/json", json.dumps(quirks["error"][1]))
        if self.path not in BUILDERS:
            return self._send_payload(200, "application/json", json.dumps(EMBEDDINGS))
        build_reply, build_events = BUILDERS[self.path]
        text = quirks.get("reply", "Paris")
        reply = build_reply(text(body) if callable(text) else text, quirks.get("tool_call"), f"r{len(server.bodies)}")
        if not body.get("stream"):
            return self._send_payload(200, "application/json", json.dumps(reply))
        chunks = quirks.get("edit_events", list)(list(build_events(reply)))
        events = "".join(f"event: {chunk['type']}\ndata: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return self._send_payload(200, "text/event-stream", events[: quirks.get("truncated_length")])

    def _send_payload(self, status, content_type, payload):
        self.server.last_payload = payload
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload.encode())
