"""Server-specific behavior, with each server's actual error messages."""

import math

import pytest
from fake_server import FakeServer
from helpers import assert_cli_error, read_jsonl

from consensus import ConsensusError, Estimator, calibrate

MESSAGES = [{"role": "user", "content": "Where?"}]


def score_rows(script, rows="Where?", quirks=None, **options):
    with FakeServer(script=script, **quirks or {}) as server:
        url = server.url + options.pop("path", "")
        return Estimator("m", base_url=url, cluster="exact", k=3, **options).score(rows), server


def build_choices(body, content, tokens=(), **fields):
    logprobs = {"content": [{"token": token, "logprob": logprob} for token, logprob in tokens]}
    message = {"content": content} | fields.pop("message", {})
    return 200, [{"message": message, "finish_reason": "stop", "logprobs": logprobs} | fields] * body.get("n", 1)


def match_where_question(reply):
    return lambda body: reply(body) if "Where?" in str(body["messages"][-1]) else None


def emulate_gemini(body):
    unknown = [
        name for name in ("top_k", "min_p", "repetition_penalty", "chat_template_kwargs", "seed") if name in body
    ]
    message = "\n".join(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.' for name in unknown)
    return unknown and (400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}])


def emulate_tgi(body):
    error = {"error": "Input validation error: `top_p` must be > 0.0 and < 1.0", "error_type": "validation"}
    return body.get("top_p") == 1 and (422, error)


def emulate_sglang(body):
    error = {"object": "error", "message": "top_k must be -1 (disable) or at least 1, got 0.", "code": 400}
    return body.get("top_k") == 0 and (400, error)


def reject_chat_template(body):
    return "chat_template_kwargs" in body and (400, "chat_template is not supported for Mistral tokenizers.")


@pytest.mark.parametrize(
    ("script", "name", "sent"),
    [
        (emulate_gemini, "top_k", None),
        (emulate_tgi, "top_p", None),
        (emulate_sglang, "top_k", -1),
        (reject_chat_template, "chat_template_kwargs", None),
        (reject_chat_template, "logprobs", True),
        (lambda body: "min_p" in body and (422, "Extra inputs are not permitted"), "min_p", None),
    ],
)
def test_rejected_parameter_is_detected(script, name, sent):
    [record], server = score_rows(script)
    assert (record.answer, server.bodies[-1].get(name)) == ("Paris", sent)


def emulate_reasoning_model(body):
    if "max_tokens" in body:
        return 400, "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    if "logprobs" in body:
        return 403, "You are not allowed to request logprobs from this model"
    if "temperature" in body:
        return 400, "Unsupported value: 'temperature' does not support 0 with this model."
    return body["max_completion_tokens"] < 100 and build_choices(body, "", finish_reason="length")


def test_reasoning_model_gets_budget_and_default_temperature():
    quirks = {"usage": {"completion_tokens_details": {"reasoning_tokens": 4}}}
    [record], _ = score_rows(emulate_reasoning_model, quirks=quirks)
    assert (all(record.samples), record.meta["confidence_from"]) == (True, "support")
    with pytest.raises(ConsensusError, match="does not support temperature"):
        score_rows(emulate_reasoning_model, quirks=quirks, temperature=0.7)


def test_answer_logprobs_exclude_reasoning():
    tokens = [("Paris", -3.0), (" or Lyon?", -2.0), ("</think>", -1.0), ("\n\n", -1.0), ("Par", -0.25), ("is", -0.5)]

    def build_response(body):
        return build_choices(body, "\n\nParis", tokens, message={"reasoning_content": "Paris or Lyon?"})

    [record], _ = score_rows(build_response)
    assert (record.answer, record.answer_logprobs) == ("Paris", [-0.25, -0.5])
    with pytest.raises(ConsensusError, match="p_true needs"):
        score_rows(build_response, methods="p_true")


def test_reasoning_without_opening_tag_is_stripped():
    def build_response(body):
        if body["max_tokens"] < 100 or "Why?" in body["messages"][-1]["content"]:
            return build_choices(body, "Okay, the user asks", finish_reason="length")
        return build_choices(body, "Okay, the user asks where.\n</think>\n\nParis")

    (complete, truncated), _ = score_rows(build_response, ["Where?", "Why?"])
    assert (complete.answer, truncated.answer, "reasoning reached the token limit" in truncated.error) == (
        "Paris",
        None,
        True,
    )


@pytest.mark.parametrize("reason", ["error", "content_filter"])
def test_aborted_reply_fails_row(reason):
    [record], _ = score_rows(match_where_question(lambda body: build_choices(body, "Par", finish_reason=reason)))
    assert (record.answer, reason in record.error, record.retry) == (None, True, reason == "error")


PARSE_ERRORS = [
    "Failed to parse input at pos 3: Par\ufffd",
    "The model produced output that does not match the expected Content-only format",
]


@pytest.mark.parametrize("error_message", PARSE_ERRORS)
def test_unparsable_sample_preserves_other_samples(error_message):
    [clean], server = score_rows(lambda _: None)
    second = next(body["seed"] for body in server.bodies if "n" in body) + 1
    [record], _ = score_rows(
        match_where_question(lambda body: second - body["seed"] in range(body.get("n", 1)) and (500, error_message))
    )
    assert (record.error, record.samples) == (None, [clean.samples[0], "", clean.samples[2]])


def test_unparsable_answer_is_not_retryable():
    [record], _ = score_rows(match_where_question(lambda _: (500, PARSE_ERRORS[0])))
    assert ("Failed to parse" in record.error, record.retry) == (True, False)


def test_moderation_fails_row_and_billing_error_aborts_job():
    flagged = match_where_question(lambda _: (403, "Your chosen model requires moderation and your input was flagged"))
    (failed, valid), _ = score_rows(flagged, ["Where?", "When?"])
    assert ("flagged" in failed.error, valid.error) == (True, None)
    with pytest.raises(ConsensusError, match="402"):
        score_rows(match_where_question(lambda _: (402, "Insufficient credits")))


def test_azure_url_key_and_top_logprobs_limit(monkeypatch):
    def limit_top_logprobs(body):
        return body["top_logprobs"] > 5 and (400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")

    monkeypatch.setenv("OPENAI_API_KEY", "azure-key")
    [record], server = score_rows(limit_top_logprobs, methods="p_true", path="/chat/completions?api-version=2024-10-21")
    assert record.confidence == pytest.approx(0.8)
    path, headers = server.requests[-1]
    assert (path, headers["api-key"]) == ("/v1/chat/completions?api-version=2024-10-21", "azure-key")


def test_replay_overrides_only_sampling_params():
    content_parts = [
        {"type": "text", "text": "Where?"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}},
    ]
    parameters = {
        "tools": [{"type": "function"}],
        "response_format": {"type": "json_object"},
        "stop": ["!"],
        "max_tokens": 9,
    }
    request = {
        "messages": [{"role": "user", "content": content_parts}],
        "temperature": 0,
        "seed": 7,
        "n": 1,
        "top_p": 0.1,
    }
    [record], server = score_rows(lambda _: None, {"request": request | parameters, "response": "Paris"})
    sent = server.bodies[-1]
    assert (
        parameters | {"messages": request["messages"], "temperature": 1, "n": 3, "top_p": 1}
    ).items() <= sent.items()
    assert (sent["seed"] != 7, record.question) == (True, "Where?")


def test_sampled_tool_calls_match_logged_call():
    def build_tool_call(arguments):
        return {"content": None, "tool_calls": [{"id": arguments, "function": {"name": "go", "arguments": arguments}}]}

    row = {
        "messages": [*MESSAGES, {"role": "assistant"} | build_tool_call('{"a": 1, "b": 2}')],
        "tools": [{"type": "function"}],
    }
    [record], _ = score_rows(
        match_where_question(lambda body: build_choices(body, None, message=build_tool_call('{"b":2,"a":1}'))), row
    )
    assert record.confidence_by["agreement"] == 1


def test_function_backend_rejects_tools_and_applies_stop():
    estimator = Estimator(backend=lambda *_: "Paris; and more", cluster="exact")
    row = {"messages": MESSAGES, "response": "Paris"}
    stopped, with_tools = estimator.score([row | {"stop": ["?", ";"]}, row | {"tools": [{"type": "function"}]}])
    assert (set(stopped.samples), "cannot replay a request with tools" in with_tools.error) == ({"Paris"}, True)


def test_policy_detects_changed_system_prompt():
    def build_rows(system):
        return [
            {"messages": [{"role": "system", "content": system(n)}, *MESSAGES], "response": "a", "correct": n % 3 > 0}
            | {"samples": ["a", "ab"[n % 2]], "question": f"Q{n}?"}
            for n in range(40)
        ]

    def fit_policy(system):
        return calibrate(Estimator(cluster="exact").score(build_rows(system)), coverage=0.5)

    fixed = Estimator(cluster="exact", policy=fit_policy(lambda _: "Be brief."))
    assert all(record.decision for record in fixed.score(build_rows(lambda _: "Be  brief. ")))
    with pytest.raises(ConsensusError, match="the system prompt"):
        fixed.score(build_rows(lambda _: "Be thorough."))
    templated = Estimator(cluster="exact", policy=fit_policy(lambda n: f"Passage {n}."))
    assert all(record.decision for record in templated.score(build_rows(lambda n: f"Passage {n + 99}.")))


def test_usage_and_cost_are_reported(run_cli, questions_factory):
    with FakeServer() as server:
        options = f"--model m --base-url {server.url} --cluster exact -k 4 --prompt-price 2 --completion-price 10"
        result = run_cli("score", questions_factory(5), "-o out.jsonl --methods agreement,p_true", options)
        assert_cli_error(run_cli("ask Who? --prompt-price -1", options.partition("--prompt")[0]), "price")
    meta = read_jsonl("out.jsonl")[0]["meta"]
    assert (meta["prompt_tokens"], meta["completion_tokens"], meta["cost"]) == (60, 12, 240e-6)
    assert "300 prompt and 60 completion tokens, which cost 0.001200" in result.err


def test_diversity_probe_sends_one_request():
    _, server = score_rows(lambda _: None)
    assert (len(server.diversity_probes), [body["n"] for body in server.bodies if "n" in body]) == (1, [3])


def test_shared_seed_is_detected_when_k_is_two():
    with FakeServer(shares_seed=True) as server:
        Estimator("m", base_url=server.url, cluster="exact", k=2).score("Where?")
    assert not any("n" in body for body in server.bodies)


def test_deterministic_server_is_rejected():
    def echo_prompt(body):
        return build_choices(body, body["messages"][-1]["content"] * 2)

    with pytest.raises(ConsensusError, match="same reply for every seed"):
        score_rows(echo_prompt, quirks={"scripts_diversity_probe": True})


def test_constant_probe_reply_is_inconclusive():
    [record], server = score_rows(lambda body: build_choices(body, "Paris"), quirks={"scripts_diversity_probe": True})
    assert (record.samples, any("n" in body for body in server.bodies)) == (["Paris"] * 3, False)


@pytest.mark.parametrize("max_choices", [1, 2])
def test_generic_error_reduces_n(max_choices):
    def reject_candidates(body):
        error = {"code": 400, "message": "Multiple candidates is not enabled for this model"}
        return body.get("n", 1) > max_choices and (400, [{"error": error}])

    [expected], _ = score_rows(lambda _: None)
    [record], _ = score_rows(reject_candidates, quirks={"scripts_diversity_probe": True})
    assert (record.error, record.samples) == (None, expected.samples)


def reject_temperature_with_top_p(body):
    message = "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    return "temperature" in body and "top_p" in body and (400, message)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, (1, None)), ({"temperature": 0.7}, (0.7, None)), ({"top_p": 0.9}, (None, 0.9))]
)
def test_temperature_top_p_conflict_drops_default(options, expected):
    _, server = score_rows(reject_temperature_with_top_p, quirks={"scripts_diversity_probe": True}, **options)
    sent = {
        "n" in body: (body.get("temperature"), body.get("top_p")) for body in server.bodies if "Where?" in str(body)
    }
    assert sent == {False: (0, None), True: expected}


def test_explicit_temperature_top_p_conflict_raises():
    with pytest.raises(ConsensusError, match="only one of temperature and top_p"):
        score_rows(reject_temperature_with_top_p, temperature=0.7, top_p=0.9)


@pytest.mark.parametrize("truncated", [{"message": {"role": "assistant"}}, {"message": {"content": ""}}, {}])
@pytest.mark.parametrize("probe_reasoning_tokens", [0, 100])
def test_hidden_reasoning_gets_token_budget(truncated, probe_reasoning_tokens):
    def emulate_hidden_reasoning(body):
        question = body["messages"][-1]["content"]
        token_count = 500 if "Where?" in question else 9000 if "Why?" in question else probe_reasoning_tokens
        choice = truncated | {"finish_reason": "length"}
        return body["max_tokens"] < token_count and (200, [choice] * body.get("n", 1))

    logged = {"messages": [{"role": "user", "content": "Why?"}], "response": "Paris"}
    (answered, *exhausted), _ = score_rows(emulate_hidden_reasoning, ["Where?", "Why?", logged])
    assert (answered.answer, all(answered.samples)) == ("Paris", True)
    assert all("reasoning reached the token limit" in record.error for record in exhausted)


def test_reasoning_is_inferred_from_total_tokens():
    def truncate_reply(body):
        return body["max_tokens"] < 100 and build_choices(body, "Pa", finish_reason="length")

    [record], _ = score_rows(truncate_reply, quirks={"usage": {"completion_tokens": 2, "total_tokens": 122}})
    assert (record.answer, record.meta["completion_tokens"]) == ("Paris", 2 * 102)


@pytest.mark.parametrize("reasoning", ["Paris or Lyon?", None])
def test_reasoning_budget_fits_context_window(reasoning):
    def limit_window(body):
        if body.get("max_tokens", 0) > 512:
            return 400, f"max_tokens={body['max_tokens']} cannot be greater than max_model_len=512."
        finish_reason = "length" if body.get("max_tokens") == 4 else "stop"
        return build_choices(body, "Paris", message={"reasoning": reasoning}, finish_reason=finish_reason)

    [record], server = score_rows(limit_window)
    assert (record.error, record.samples) == (None, ["Paris"] * 3)
    assert reasoning or server.bodies[-1]["max_tokens"] == 24


@pytest.mark.parametrize(
    "malformed",
    [
        None,
        {"message": None, "finish_reason": "stop"},
        {"message": "Paris"},
        {"message": {"tool_calls": [{}]}},
        {"message": {"content": "Paris"}, "logprobs": {"content": [None]}},
    ],
)
def test_malformed_choice_empties_sample_or_fails_row(malformed):
    valid = {"message": {"content": "Paris"}, "finish_reason": "stop"}
    [record], _ = score_rows(
        match_where_question(lambda body: (200, [malformed, valid, valid] if "n" in body else [valid]))
    )
    assert (record.error, record.samples) == (None, ["", "Paris", "Paris"])
    (failed, scored), _ = score_rows(match_where_question(lambda _: (200, [malformed])), ["Where?", "When?"])
    assert (failed.answer, failed.retry, scored.error) == (None, True, None)


def test_infinite_logprob_and_surrogate_preserve_text():
    [record], _ = score_rows(
        match_where_question(lambda body: build_choices(body, "Paris", [("Paris", -math.inf), ("\ud83d", -1.0)]))
    )
    assert (record.answer, record.answer_logprobs, record.error) == ("Paris", None, None)


@pytest.mark.parametrize(
    "constraint",
    [{"structured_outputs": {"choice": ["B"]}}, {"grammar": 'root ::= "B"'}, {"functions": [{"name": "f"}]}],
)
def test_output_constraint_is_replayed_or_rejected(constraint):
    row = {"request": {"messages": MESSAGES, "api_base": "http://127.0.0.1:1"} | constraint, "response": "B"}
    [record], server = score_rows(lambda body: constraint.items() <= body.items() and build_choices(body, "B"), row)
    assert (record.confidence_by["agreement"], "api_base" in server.bodies[-1]) == (1, False)
    [record] = Estimator(backend=lambda *_: "Paris", cluster="exact").score(row)
    assert f"cannot replay a request with {next(iter(constraint))}" in record.error
