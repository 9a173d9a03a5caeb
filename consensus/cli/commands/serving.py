"""The `serve` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from consensus.cli.options import add_settings_options, load_config_defaults
from consensus.cli.output import print_lines
from consensus.core.errors import ConsensusError


@add_settings_options(exclude=("answer_is", "column", "encoding", "split"))
def serve(
    options: dict[str, Any],
    host: Annotated[str, typer.Option(help="A non-loopback host requires CONSENSUS_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Append each record to this file, for monitor.")
    ] = None,
    max_body: Annotated[
        int | None, typer.Option(min=1, help="Body limit in bytes. Default: 1 MiB; 32 MiB for chat.")
    ] = None,
    max_k: Annotated[int | None, typer.Option(help="Maximum samples per row. Default: max(64, k).")] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Maximum rows queued or in progress.")] = 1024,
    timeout: Annotated[
        float, typer.Option(min=0.001, help="Timeout in seconds for a reply, and separately for scoring it.")
    ] = 120,
    cache: Annotated[int, typer.Option(min=0, metavar="ROWS", help="Size of the score cache for identical rows.")] = 0,
    withhold: Annotated[
        bool, typer.Option("--withhold", help="Proxy: replace an abstained answer with a refusal.")
    ] = False,
    replace_with: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Proxy: replace an abstained answer with this text.")
    ] = None,
    shadow: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="FRACTION", help="Proxy: score this fraction after replying.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.toml", is_eager=True, callback=load_config_defaults, help="Defaults for these options."
        ),
    ] = None,
) -> None:
    """Serve the estimator over HTTP. With --base-url, also act as a proxy for that server."""
    from consensus.pipeline.estimator import Estimator
    from consensus.pipeline.tasks import create_scoring_task

    try:
        from consensus.server.app import bind_socket, create_app, run_server
    except ImportError as error:
        raise ConsensusError(f"serve requires {error.name}; install the serve extra") from error
    from consensus.backends.openai import OpenAIBackend
    from consensus.server.proxy import Proxy, ProxyConfig
    from consensus.server.scoring_service import EstimatorScoringService, ServerLimits, TableScoringService

    task = create_scoring_task(options | {"answer_is": "model"})
    backend, proxy_config = task.model_pool.selected_backend, ProxyConfig(withhold, replace_with, shadow)
    proxy_config.validate_options(has_policy=task.settings.policy is not None)
    if isinstance(backend, OpenAIBackend) and not isinstance(task, Estimator):
        raise ConsensusError("--base-url cannot be used with a --policy calibrated on a table of confidences")
    if proxy_config != ProxyConfig() and not isinstance(backend, OpenAIBackend):
        raise ConsensusError("--withhold, --replace-with and --shadow are proxy options and require --base-url")
    listener, api_key = bind_socket(host, port)
    max_samples = max_k or max(ServerLimits.max_k, task.settings.k)
    limits = ServerLimits(
        max_body or ServerLimits.max_body_bytes,
        max_samples,
        max_queue,
        timeout,
        cache,
        max_body or ServerLimits.max_chat_bytes,
    )
    service = (
        EstimatorScoringService(task, limits, log)
        if isinstance(task, Estimator)
        else TableScoringService(task, limits, log)
    )
    listener.listen(max_queue)
    url, proxy = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", None
    if isinstance(service, EstimatorScoringService) and isinstance(backend, OpenAIBackend):
        proxy, extra_completions = Proxy(service, backend, proxy_config), service.estimator.max_extra_completions
        print_lines(
            f"as a proxy at {url}/v1, each request that is scored costs up to {extra_completions} more completions",
            to_stderr=True,
        )
    print_lines(f"serving on {url}", to_stderr=True)
    run_server(create_app(service, api_key, proxy), listener, timeout)
