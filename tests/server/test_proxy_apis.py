"""The Responses and Messages routes, the pass-through routes and the verdict headers, with the stock clients."""

import json
import os
from types import SimpleNamespace

import anthropic
import openai
import pytest
from helpers import read_jsonl
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from proxy_helpers import build_request, make_constant_script, start_proxy

from consensus.core.records import mark_failed
from consensus.core.tool_calls import split_reply
from consensus.server.apis.response_history import ResponseHistory
from consensus.server.proxy import ProxyConfig
from consensus.server.scoring_service import EstimatorScoringService

WITHHOLD, REPLACE = ProxyConfig(withhold=True), ProxyConfig(replacement="Ask a person.")
API_KEY = "sk-proj-Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4z"
PASSAGE, UNSUPPORTED_CLAIM = "The museum opens at nine.", "Zebras eat grass."
BODIES = {
    "/v1/chat/completions": build_request(temperature=0),
    "/v1/responses": {"model": "m", "input": "Where?"},
    "/v1/messages": build_request(max_tokens=20),
}
NEW_PATHS = list(BODIES)[1:]


def create_anthropic_client(server, api_key="x"):
    return anthropic.Anthropic(base_url="http://127.0.0.1", api_key=api_key, http_client=server.http, max_retries=0)


def call_responses(server, stream, **parameters):
    parameters = BODIES["/v1/responses"] | parameters
    if stream:
        with server.openai.responses.stream(**parameters) as events:
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            response = events.get_final_response()
        assert "".join(deltas) == response.output_text
    else:
        response = server.openai.responses.create(**parameters)
    is_refusal = any(part.type == "refusal" for item in response.output for part in getattr(item, "content", 0) or ())
    return SimpleNamespace(id=response.id, text=response.output_text, is_refusal=is_refusal, verdict=response.consensus)


def call_messages(server, stream, **parameters):
    messages, parameters = create_anthropic_client(server).messages, BODIES["/v1/messages"] | parameters
    if stream:
        with messages.stream(**parameters) as events:
            [verdict] = [event.consensus for event in events if hasattr(event, "consensus")]
            message = events.get_final_message()
    else:
        message = messages.create(**parameters)
        verdict = message.consensus
    is_refusal = message.stop_reason == "refusal"
    text = "" if is_refusal else "".join(block.text for block in message.content if block.type == "text")
    assert message.usage.input_tokens == 20
    return SimpleNamespace(text=text, is_refusal=is_refusal, verdict=verdict)


each_client = pytest.mark.parametrize("call_api", [call_responses, call_messages])
each_mode = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    log = tmp_path_factory.mktemp("apis") / "log.jsonl"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
        with start_proxy(log=log) as server:
            server.get_last_row = lambda: read_jsonl(log)[-1]
            yield server


@pytest.fixture
def server(shared_server):
    upstream = shared_server.upstream
    upstream.quirks = {"script": make_constant_script("Paris")}
    upstream.bodies.clear()
    upstream.requests.clear()
    return shared_server


@each_client
@each_mode
@pytest.mark.parametrize(("text", "confidence"), [("Paris", 1), ("Quimper 😀", 0)])
def test_reply_is_scored_against_replayed_samples(server, call_api, stream, text, confidence):
    server.upstream.quirks["reply"] = text
    instructions = {"instructions" if call_api is call_responses else "system": "Be brief."}
    result, row = call_api(server, stream, **instructions), server.get_last_row()
    assert (result.text, result.verdict["confidence"]) == (text, confidence)
    assert (row["id"], row["answer"], row["question"]) == (result.verdict["id"], text, "Where?")
    assert server.upstream.bodies[-1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Where?"},
    ]


@pytest.mark.parametrize("path", NEW_PATHS)
@each_mode
def test_payloads_are_forwarded_unchanged(server, path, stream):
    def parse_payloads(text):
        return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if "{" in line]

    body = BODIES[path] | {"stream": stream}
    server.upstream.quirks["script"] = lambda _: (400, "No samples")
    text = server.http.post(path, json=body | {"context": PASSAGE, "api_base": "unused"}).text
    payloads = parse_payloads(text)
    verdicts = [part.pop("consensus", None) for payload in payloads for part in (payload, payload.get("response", {}))]
    assert (server.upstream.bodies[0], payloads) == (body, parse_payloads(server.upstream.last_payload))
    assert len(list(filter(None, verdicts))) == 1
    assert text.count("\n") == server.upstream.last_payload.count("\n")


@each_client
@each_mode
def test_tool_call_is_logged(server, call_api, stream):
    server.upstream.quirks |= {"reply": "", "tool_call": "go"}
    call_api(server, stream)
    assert server.get_last_row()["answer"] == '{"name":"go","arguments":{"to":1}}'


@each_client
@each_mode
@pytest.mark.parametrize("config", [WITHHOLD, REPLACE])
def test_unsupported_reply_is_withheld_without_samples(rag_policy, call_api, stream, config):
    with start_proxy(config, policy=rag_policy) as server:
        results = []
        for text in (PASSAGE, UNSUPPORTED_CLAIM):
            server.upstream.quirks["reply"] = text
            results.append(call_api(server, stream, extra_body={"context": [PASSAGE]}))
    accepted, withheld = results
    assert (accepted.text, accepted.verdict["decision"]) == (PASSAGE, "answer")
    assert (withheld.text, withheld.is_refusal) == (config.replacement or "", config.withhold)
    assert (withheld.verdict["decision"], withheld.verdict["withheld"]) == ("abstain", True)
    assert len(server.upstream.bodies) == 2


@pytest.mark.parametrize("path", NEW_PATHS)
@each_mode
def test_withheld_reply_leaks_nothing(rag_policy, path, stream):
    with start_proxy(WITHHOLD, policy=rag_policy, quirks={"reply": "QZX", "tool_call": "QZX"}) as server:
        response = server.http.post(path, json=BODIES[path] | {"stream": stream, "context": PASSAGE})
    assert (response.status_code, set("QZX") & set(response.text)) == (200, set())


@pytest.mark.parametrize("content", [{"text": "QZX"}, "QZX"], ids=["malformed reply", "failing judge"])
def test_unscored_reason_does_not_quote_withheld_reply(policy, monkeypatch, caplog, content):
    async def fail_records(_service, _estimator, records, _trace):
        return [mark_failed(record, f"cannot parse {record.answer!r}") for record in records]

    monkeypatch.setattr(EstimatorScoringService, "score_records", fail_records)
    with start_proxy(WITHHOLD, policy=policy) as server:
        server.upstream.quirks["script"] = make_constant_script(content)
        response = server.http.post("/v1/chat/completions", json=build_request())
    assert (response.json()["consensus"]["withheld"], "QZX" in response.text) == (True, False)
    assert "QZX" in caplog.text


def test_unscored_reason_of_withheld_reply_names_transport_failure(rag_policy):
    with start_proxy(WITHHOLD, policy=rag_policy, quirks={"edit_events": lambda chunks: chunks[:-2]}) as server:
        assert "broke off" in call_responses(server, True).verdict["unscored"]


@pytest.mark.parametrize("path", BODIES)
@each_mode
@pytest.mark.parametrize("config", [ProxyConfig(), WITHHOLD])
def test_headers_have_the_verdict_if_it_precedes_the_body(tmp_path, policy, path, stream, config):
    with start_proxy(config, policy=policy, log=tmp_path / "log.jsonl") as server:
        headers = server.http.post(path, json=BODIES[path] | {"stream": stream}).headers
    [row] = read_jsonl(tmp_path / "log.jsonl")
    names = ["id"] if stream and not config.withhold else ["id", "confidence", "decision"]
    expected = {f"x-consensus-{name}": str(row[name]) for name in names}
    assert {name: value for name, value in headers.items() if name.startswith("x-consensus")} == expected
    assert row["decision"] == "answer"


@pytest.mark.parametrize("use_responses_api", [False, True])
@each_mode
def test_langchain_reads_verdict_headers(rag_policy, use_responses_api, stream):
    quirks = {"reply": UNSUPPORTED_CLAIM, "script": make_constant_script(UNSUPPORTED_CLAIM)}
    with start_proxy(REPLACE, policy=rag_policy) as server:
        server.upstream.quirks |= quirks
        model = ChatOpenAI(
            model="any",
            base_url="http://127.0.0.1/v1",
            api_key="x",
            http_client=server.http,
            include_response_headers=True,
            use_responses_api=use_responses_api,
            streaming=stream,
        )
        message = model.invoke("When?", extra_body={"context": [PASSAGE]})
    assert (message.text, message.response_metadata["headers"]["x-consensus-decision"]) == ("Ask a person.", "abstain")


@pytest.mark.parametrize(
    ("call_api", "error"), [(call_responses, openai.APIError), (call_messages, anthropic.APIError)]
)
@pytest.mark.parametrize("length", [0, 20, -30])
def test_truncated_stream_raises_client_error(server, call_api, error, length):
    server.upstream.quirks |= {"edit_events": lambda chunks: chunks[:-2], "truncated_length": length}
    with pytest.raises(error, match="broke off"):
        call_api(server, True)
    assert (length < 0) == ("Pari" in json.dumps(server.get_last_row()))


@pytest.mark.parametrize("path", NEW_PATHS)
@pytest.mark.parametrize(
    "chunk",
    [
        {"type": "error", "message": f"Quota exceeded for {API_KEY[:16]}"},
        {"type": "error", "error": {"message": f"Quota exceeded for {API_KEY[:16]}"}},
    ],
)
def test_error_event_is_redacted_and_unscored(server, path, chunk):
    server.upstream.quirks["edit_events"] = lambda chunks: [*chunks[:-3], chunk]
    text = server.http.post(path, json=BODIES[path] | {"stream": True}).text
    assert ("Quota exceeded for [hidden]" in text, "Ab3" in text, '"unscored"' in text) == (True, False, True)
    assert "Quota exceeded" in server.get_last_row()["error"]


@pytest.mark.parametrize(
    ("path", "chunk"),
    [
        ("/v1/responses", {"type": "response.output_text.delta", "delta": 7}),
        ("/v1/messages", {"type": "content_block_delta", "index": 9, "delta": {"type": "text_delta", "text": "not"}}),
        ("/v1/messages", {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "not"}}),
    ],
)
def test_malformed_event_is_unscored(server, path, chunk):
    server.upstream.quirks["edit_events"] = lambda chunks: [*chunks[:3], chunk, *chunks[3:]]
    server.http.post(path, json=BODIES[path] | {"stream": True})
    assert "malformed event" in server.get_last_row()["error"]


def test_terminal_event_without_output_is_scored_from_items(server):
    def remove_output(chunks):
        return [*chunks[:-1], chunks[-1] | {"response": chunks[-1]["response"] | {"output": []}}]

    server.upstream.quirks["edit_events"] = remove_output
    server.http.post("/v1/responses", json=BODIES["/v1/responses"] | {"stream": True})
    assert (server.get_last_row()["answer"], server.get_last_row()["confidence"]) == ("Paris", 1)


def test_blocks_in_message_start_are_scored(server):
    def move_blocks_to_start(chunks):
        blocks = [{"type": "text", "text": "Going."}, {"type": "tool_use", "id": "t", "name": "go", "input": {"to": 1}}]
        return [chunks[0] | {"message": chunks[0]["message"] | {"content": blocks}}, *chunks[-2:]]

    server.upstream.quirks["edit_events"] = move_blocks_to_start
    assert call_messages(server, True).text == "Going."
    assert split_reply(server.get_last_row()["answer"]) == ("Going.", '{"name":"go","arguments":{"to":1}}')


def test_hosted_tool_results_are_passages(rag_policy):
    def add_search_call(chunks):
        call = {"type": "file_search_call", "id": "fs_1", "status": "completed", "results": [{"text": PASSAGE}]}
        chunks[-1]["response"]["output"].insert(0, call)
        return chunks

    with start_proxy(WITHHOLD, policy=rag_policy, quirks={"reply": PASSAGE, "edit_events": add_search_call}) as server:
        assert call_responses(server, True).verdict["decision"] == "answer"


@each_mode
def test_previous_response_is_replayed(server, stream):
    first = call_responses(server, stream, instructions="Be brief.")
    second = call_responses(server, stream, input="And then?", previous_response_id=first.id)
    call_responses(server, stream, input="Sure?", previous_response_id=second.id)
    *_, forwarded, replayed = server.upstream.bodies
    assert (forwarded["input"], forwarded["previous_response_id"]) == ("Sure?", second.id)
    assert [message["content"] for message in replayed["messages"]] == [
        "Where?",
        "Paris",
        "And then?",
        "Paris",
        "Sure?",
    ]
    assert "previous_response_id" not in replayed


def test_unknown_previous_response_is_unscored(server):
    verdict = call_responses(server, False, previous_response_id="resp_unknown").verdict
    assert (verdict["confidence"], len(server.upstream.bodies)) == (None, 1)
    assert "previous_response_id" in verdict["unscored"]


def test_conversation_continues_without_withheld_answer(rag_policy):
    with start_proxy(REPLACE, policy=rag_policy) as server:
        previous_id = None
        for question, text in (("A?", PASSAGE), ("B?", UNSUPPORTED_CLAIM), ("C?", UNSUPPORTED_CLAIM), ("D?", PASSAGE)):
            server.upstream.quirks["reply"] = text
            previous_id = call_responses(
                server, False, input=question, previous_response_id=previous_id, extra_body={"context": PASSAGE}
            ).id
    body = server.upstream.bodies[-1]
    assert body["previous_response_id"] == "r1"
    assert [item["content"] for item in body["input"]] == ["B?", "Ask a person.", "C?", "Ask a person.", "D?"]


def test_item_reference_is_replayed(server):
    first = server.openai.responses.create(**BODIES["/v1/responses"])
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    items = [{"role": "user", "content": "Where?"}, *references, {"role": "user", "content": "Sure?"}]
    call_responses(server, False, input=items)
    *_, forwarded, replayed = server.upstream.bodies
    assert forwarded["input"] == items
    assert [message["content"] for message in replayed["messages"]] == ["Where?", "Paris", "Sure?"]


@pytest.mark.parametrize("is_reference", [False, True])
def test_id_of_replacement_is_not_sent_upstream(rag_policy, is_reference):
    with start_proxy(REPLACE, policy=rag_policy) as server:
        [item] = server.http.post("/v1/responses", json=BODIES["/v1/responses"]).json()["output"]
        item = {"type": "item_reference", "id": item["id"]} if is_reference else item
        call_responses(server, False, input=[item, {"role": "user", "content": "Sure?"}])
    assert server.upstream.bodies[-1]["input"][0] == {"role": "assistant", "content": "Ask a person."}


def test_tool_call_is_not_checked_against_passages(server):
    server.upstream.quirks |= {"reply": "", "tool_call": "go"}
    instructions = f"Answer from the context.\n\nContext:\n{PASSAGE} Tickets cost five euros. Children enter free."
    assert call_responses(server, False, instructions=instructions).verdict["checked_against"] == ["samples"]


def test_history_evicts_oldest_turns_and_survives_reused_ids():
    history = ResponseHistory(max_bytes=25_000)
    for response_id, previous_id in (("a", None), ("b", "a"), ("c", None), ("c", "c")):
        history.add_turn(response_id, previous_id, ["x" * 10_000], False)
    assert [history.get_turn(response_id) is not None for response_id in "abc"] == [False, True, True]
    assert (history.collect_items("b"), history.collect_items("c")) == (None, None)


def test_background_response_is_rejected(server):
    with pytest.raises(openai.BadRequestError, match="background"):
        call_responses(server, False, background=True)
    assert not server.upstream.bodies


def test_anthropic_client_authenticates_and_gets_its_error_format(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with start_proxy(key="the-callers") as server:
        with pytest.raises(anthropic.AuthenticationError) as error:
            call_messages(server, False)
        client = create_anthropic_client(server, "the-callers")
        client.beta.messages.create(**BODIES["/v1/messages"], betas=["b1"])
    assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "authentication_error")
    headers = server.upstream.requests[0][1]
    assert (headers["x-api-key"], headers["anthropic-beta"]) == (API_KEY, "b1")
    assert (headers["anthropic-version"], "the-callers" in str(headers)) == (
        client.default_headers["anthropic-version"],
        False,
    )


def test_models_and_embeddings_pass_through(server):
    embeddings = OpenAIEmbeddings(
        base_url="http://127.0.0.1/v1", api_key="x", http_client=server.http, check_embedding_ctx_length=False
    )
    assert embeddings.embed_query("Where?") == [0.5, 0.25]
    assert [model.id for model in server.openai.models.list(extra_query={"limit": 5, "api_base": "unused"})] == ["m"]
    assert [(path, headers["Authorization"]) for path, headers in server.upstream.requests] == [
        ("/v1/embeddings", f"Bearer {API_KEY}"),
        ("/v1/models?limit=5", f"Bearer {API_KEY}"),
    ]


@pytest.mark.parametrize("path", ["/v1/embeddings", *NEW_PATHS])
@pytest.mark.parametrize("status", [200, 429])
def test_upstream_error_is_redacted(server, path, status):
    server.upstream.quirks["error"] = status, {"error": {"message": f"Quota exceeded for {API_KEY[:16]}"}}
    response = server.http.post(path, json=BODIES.get(path, {"input": "Where?"}))
    assert (response.status_code, response.json()["error"]["message"]) == (status, "Quota exceeded for [hidden]")


def test_pass_through_routes_require_api_key():
    with start_proxy(key="the-callers") as server:
        responses = server.http.get("/v1/models"), server.http.post("/v1/embeddings", json={})
    assert ([response.status_code for response in responses], server.upstream.requests) == ([401, 401], [])


@pytest.mark.parametrize(
    "route",
    [
        "POST /v1/completions",
        "GET /v1/responses/r1",
        "GET /v1/chat/completions",
        "GET /v1/models/m",
        "POST /v1/messages/batches",
        "POST /v1/models",
    ],
)
def test_other_routes_are_not_forwarded(server, route):
    response = server.http.request(*route.split(), json={})
    assert (response.status_code in (404, 405), server.upstream.requests) == (True, [])
    assert response.json()["error"]["message"].endswith(f"got {route}")


@pytest.mark.skipif("CONSENSUS_TEST_SERVER" not in os.environ, reason="needs a real server")
@each_mode
def test_real_server_replies_are_screened(tmp_path, rag_policy, stream):
    options = {"model": "local", "temperature": 0, "stream": stream, "extra_body": {"context": PASSAGE}}
    log, base_url = tmp_path / "log.jsonl", os.environ["CONSENSUS_TEST_SERVER"]
    with start_proxy(policy=rag_policy, log=log, base_url=base_url) as server:
        response = server.openai.responses.create(input="Where?", max_output_tokens=3, **options)
        response = list(response)[-1].response if stream else response
        options["extra_body"]["temperature"] = options.pop("temperature")
        message = create_anthropic_client(server).messages.create(
            **BODIES["/v1/messages"] | options | {"max_tokens": 3}
        )
        verdicts = response.consensus, (list(message)[-2] if stream else message).consensus
    assert [(row["id"], row["answer"]) for row in read_jsonl(log)] == [
        (verdict["id"], response.output_text) for verdict in verdicts
    ]
    assert all(verdict["decision"] for verdict in verdicts)
