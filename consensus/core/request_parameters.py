"""The parameters of a logged chat request: which are replayed, and whether its choices are usable as samples."""

import re
from collections.abc import Mapping
from typing import Any

_SAMPLING = re.compile(
    r"temperature|seed|n|n_cmpl|best_of|candidate_count|do_sample|use_beam_search|num_beams|samplers|sampling_\w+"
    r"|top_[pka]|top_n_sigma|min_p|min_keep|typical_p|tfs_z|\w+_penalty|repeat_last_n"
    r"|(?:mirostat|dynatemp|xtc|dry|adaptive)\w*|options|generation_config"
)
_ROUTING = re.compile(
    r"api_\w+|\w+_(?:base|url|endpoint|host|port|key|secret|transfer_params)|(?:aws|azure|vertex|bootstrap)_\w+"
    r"|(?:extra_|default_)?(?:headers|query)|authorization|(?:access|auth|hf)_token|organization|deployment_id"
    r"|provider|custom_llm_provider|route|models|model_list|user_config|\w*fallbacks|litellm_\w+"
)
"""With these a gateway such as LiteLLM or OpenRouter chooses a host, or authenticates to it."""
_PER_REQUEST = re.compile(
    r"model|messages|stream\w*|\w*logprob\w*|n_probs|return_\w+|include_reasoning|request_id|rid|timeout"
    r"|store|metadata|cache|caching"
)
"""These set how one response is delivered or stored, and do not affect its text."""

OUTPUT_CONSTRAINTS = (
    *("tools", "functions", "response_format", "structured_outputs", "grammar", "json_schema", "regex", "ebnf"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "logit_bias", "allowed_token_ids", "bad_words"),
)
"""Samples that are drawn without one of these have another form than the logged answer."""

PARAMETER_COLUMNS = (
    *OUTPUT_CONSTRAINTS,
    *("tool_choice", "function_call", "parallel_tool_calls", "stop", "stop_token_ids", "web_search_options"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "reasoning_effort", "thinking_token_budget", "verbosity"),
    *("chat_template_kwargs", "extra_body"),
)
"""The request parameters among a flat row's columns. Other columns, such as gold answers, must not reach a server."""

_REFERENCE_PROBABILITY = 0.6
_MIN_RUNNER_UP_RATE = 0.15


def flatten_extra_body(request: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `extra_body` into the request, as OpenAI's client does. Gemini reads `extra_body.google` unmerged."""
    extra_body = request.get("extra_body")
    if not isinstance(extra_body, Mapping):
        return dict(request)
    merged = {name: value for name, value in request.items() if name != "extra_body"}
    merged |= {name: value for name, value in extra_body.items() if name != "google"}
    return merged | ({"extra_body": {"google": extra_body["google"]}} if "google" in extra_body else {})


def select_replay_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return every parameter of `request` except those of sampling, routing and response delivery."""
    return {
        name: value
        for name, value in flatten_extra_body(request).items()
        if value is not None and not any(group.fullmatch(str(name)) for group in (_SAMPLING, _ROUTING, _PER_REQUEST))
    }


def is_near_greedy(request: Mapping[str, Any]) -> bool:
    """Whether choices drawn with these parameters would agree even where the model is undecided.

    The reference is two tokens with probabilities 0.6 and 0.4. The parameters are near-greedy if the second token is
    drawn less than 15% of the time. A value that is not a number counts as near-greedy.
    """
    parameters = flatten_extra_body(request)
    for container in ("options", "generation_config", "sampling_params"):
        if isinstance(nested := parameters.get(container), Mapping):
            parameters |= nested
    if parameters.get("do_sample") is False or parameters.get("use_beam_search") is True:
        return True
    try:
        temperature, top_p, top_k, min_p = (
            default if parameters.get(name) in (None, "") else float(parameters[name])
            for name, default in (("temperature", 1.0), ("top_p", 1.0), ("top_k", 0.0), ("min_p", 0.0))
        )
    except TypeError, ValueError, OverflowError:
        return True
    if temperature <= 0 or top_k == 1:
        return True
    odds: float = (1 / _REFERENCE_PROBABILITY - 1) ** (1 / temperature)
    runner_up_rate = odds / (1 + odds)
    return runner_up_rate < _MIN_RUNNER_UP_RATE or top_p <= 1 - runner_up_rate or min_p > odds
