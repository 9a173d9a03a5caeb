"""Starts the proxy in-process, in front of a stub server."""

from contextlib import contextmanager
from types import SimpleNamespace

import openai
from fake_apis import MultiApiServer
from fastapi.testclient import TestClient

from consensus import Estimator
from consensus.server.app import create_app
from consensus.server.proxy import Proxy, ProxyConfig
from consensus.server.scoring_service import EstimatorScoringService, ServerLimits

TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


def build_request(text="Where?", **overrides):
    return {"model": "m", "messages": [{"role": "user", "content": text}]} | overrides


def make_choice(message):
    return {"index": 0, "message": message, "finish_reason": "stop"}


def make_constant_script(text):
    return lambda body: (200, [make_choice({"content": text})] * body.get("n", 1))


def make_outlier_script(text):
    """Return a script that replies `text` to the client's "Odd?" request, but not to sampling requests."""

    def build_response(body):
        is_client_request = body["messages"][-1]["content"] == "Odd?" and "n" not in body
        message = text if isinstance(text, dict) else {"content": text}
        return is_client_request and (200, [make_choice(message)])

    return build_response


@contextmanager
def start_proxy(config=None, limits=None, log=None, key=None, quirks=None, **options):
    with MultiApiServer(**{"script": make_outlier_script("Quimper")} | (quirks or {})) as upstream:
        estimator = Estimator("m", cluster="exact", answer_is="model", **{"base_url": upstream.url} | options)
        service = EstimatorScoringService(estimator, limits or ServerLimits(), log)
        app = create_app(service, key, Proxy(service, estimator.model_pool.selected_backend, config or ProxyConfig()))
        upstream.bodies.clear()
        upstream.requests.clear()
        with TestClient(app, base_url="http://127.0.0.1") as http:
            client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key=key or "x", http_client=http, max_retries=0)
            yield SimpleNamespace(http=http, upstream=upstream, openai=client, create=client.chat.completions.create)
