"""The estimator's options and their validation. `Estimator`'s signature and the CLI options are built from them."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Concatenate, Literal, NamedTuple, Self, cast, get_args, get_origin
from urllib.parse import urlsplit

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.core.records import Kind
from consensus.core.requests import Truncation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MULTILINGUAL_NLI = "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7"
MAX_K = 1000


class PreloadedModel(NamedTuple):
    """A transformers model that the caller has already loaded."""

    network: Any
    tokenizer: Any


def _define_option(default: Any, group: str, help_text: str, minimum: int | None = None, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"group": group, "help": help_text, "minimum": minimum})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The parameters of `Estimator`, with their types, defaults and help texts."""

    model: Any = field(default=DEFAULT_MODEL, kw_only=False)
    tokenizer: Any = field(default=None, repr=False, compare=False)
    backend: Any = _define_option(
        "auto", "Model", "Inference backend. auto selects the server at the base URL, vLLM on a GPU, or transformers."
    )
    base_url: str | None = _define_option(
        None, "Model", "An OpenAI-compatible server. The key is read from OPENAI_API_KEY.", secret=True
    )
    chat: bool | None = _define_option(
        None, "Model", "Use the chat template, or plain text. Default: chat if there is one."
    )
    device: str | None = _define_option(None, "Model", "Such as cpu, cuda:1 or mps. Default: the accelerator, if any.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = _define_option(
        None,
        "Model",
        "Precision of local models. Default: the fastest numerically safe one that the hardware supports.",
    )
    engine: Mapping[str, Any] | None = _define_option(
        None,
        "Model",
        "NAME=VALUE for vLLM's engine, transformers' from_pretrained, or a server's request body.",
        secret=True,
    )
    concurrency: int = _define_option(16, "Model", "Maximum number of concurrent requests to a server.", minimum=1)
    prompt_price: float | None = _define_option(None, "Model", "Price per million prompt tokens, in any currency.")
    completion_price: float | None = _define_option(None, "Model", "Price per million completion tokens.")
    batch_size: int | None = _define_option(None, "Model", "Rows per batch. Default: chosen by the backend.", minimum=1)

    second_model: str | None = _define_option(
        None, "Model", "A second model, whose samples are also compared with the answer."
    )
    second_base_url: str | None = _define_option(
        None, "Model", "The second model's server. For another host, the key is read from SECOND_API_KEY.", secret=True
    )

    k: int = _define_option(10, "Sampling", "Samples per question. If set, imported samples are cut to the first k.")
    second_k: int = _define_option(
        5, "Sampling", "Samples per question from the second model. With a second model, k defaults to 5.", minimum=1
    )
    temperature: float = _define_option(1.0, "Sampling", "Temperature of the samples. The answer itself is greedy.")
    top_p: float = _define_option(
        1.0, "Sampling", "Sample from the most likely tokens with this cumulative probability."
    )
    top_k: int = _define_option(
        0, "Sampling", "Sample from this many of the most likely tokens; 0 disables it.", minimum=0
    )
    max_tokens: int | None = _define_option(
        None, "Sampling", "Maximum tokens per reply. Default: the prompt template's limit.", minimum=1
    )
    seed: int = _define_option(0, "Sampling", "Random seed. With a row's id, it determines the samples.")
    kind: Kind | None = _define_option(
        None, "Sampling", "Kind of answer. Default: choice for rows with choices, else short."
    )
    prompt: str | Path | None = _define_option(None, "Sampling", "A built-in prompt's name, or a template file.")
    prompt_for: Mapping[str, str | Path] | None = _define_option(
        None, "Scoring", "NAME=FILE replaces the prompt of verbalized, p_true, would_answer, judge or entails."
    )
    shots: int | None = _define_option(None, "Sampling", "Number of few-shot examples. Default: all.", minimum=0)
    examples: str | Path | None = _define_option(None, "Sampling", "A JSON Lines file of few-shot examples.")
    debias: bool = _define_option(False, "Sampling", "Correct the prompt's bias among option letters.")

    methods: Any = _define_option(None, "Scoring", "Comma-separated scores to compute, or all.")
    cluster: Any = _define_option("nli", "Scoring", "The judge of semantic equivalence between answers.")
    nli_model: str = _define_option(
        "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", "Scoring", "The entailment model, for every language."
    )
    grounding_model: str | Path | None = _define_option(
        None, "Scoring", "A detector from `train --kind grounding`, to use in place of the default one."
    )
    embedding_model: str = _define_option(
        "sentence-transformers/all-MiniLM-L6-v2", "Scoring", "The model for cluster=embedding."
    )
    grader: Literal["entailment", "match", "exact", "judge"] | None = _define_option(
        None, "Scoring", "How answers are checked against gold. Default: entailment if cluster is nli, else match."
    )
    judge_model: str | None = _define_option(
        None, "Scoring", "The model for grader=judge and cluster=llm. Default: the answering model."
    )

    policy: Any = _define_option(None, "Scoring", "A file from `calibrate`. It sets confidence and decision.")

    answer_is: Literal["gold", "model"] | None = _define_option(
        None, "Input", "Whether the answer column holds gold answers or a model's."
    )
    column: Mapping[str, str] | None = _define_option(
        None, "Input", "Column mapping as FIELD=HEADER, such as question=Prompt."
    )
    encoding: str | None = _define_option(
        None, "Input", "Encoding of a text input file, such as cp1252. Default: detected."
    )
    split: str | None = _define_option(
        None, "Input", "The split of a data set or directory, such as test, train+test or all."
    )


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Validated options, in which `model` is always a name."""

    model: str = _define_option(
        DEFAULT_MODEL, "Model", "A Hugging Face model ID, a directory, or a server's model name."
    )
    loaded: PreloadedModel | None = field(default=None, repr=False, compare=False)
    parent_model_count: int = field(default=0, repr=False, compare=False)
    """In a secondary model's settings, the primary model's `model_count`."""
    parent_engine: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    """In the second model's settings, the primary model's `engine`, if that model is local."""
    key_variable: str = field(default="OPENAI_API_KEY", compare=False)
    """The environment variable with the API key. One server's key must never be sent to another."""
    explicit_fields: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The names of the explicitly set options. Only these can invalidate a record's stored results."""

    @classmethod
    def from_options(cls, tokenizer: Any = None, **options: Any) -> Self:
        """Build settings from keyword arguments, where None selects the default."""
        names = [setting.name for setting in fields(cls) if setting.metadata]
        for unknown in options.keys() - names:
            raise ConsensusError(f"there is no setting {unknown!r}{format_suggestion(unknown, names)}")
        explicit = {name: value for name, value in options.items() if value is not None}
        if isinstance(model := explicit.get("model", ""), Path):
            explicit["model"] = str(model)
        elif not isinstance(model, str):
            if explicit.setdefault("backend", "transformers") != "transformers" or explicit.get("engine"):
                raise ConsensusError("backend and engine cannot be set for a model that is already loaded; omit them")
            # A transformers pipeline has both a model and a tokenizer.
            loaded = (
                PreloadedModel(model.model, model.tokenizer)
                if hasattr(model, "task")
                else PreloadedModel(model, tokenizer)
            )
            explicit |= {"loaded": loaded, "model": getattr(loaded.network, "name_or_path", "") or type(model).__name__}
        if tokenizer is not None and "loaded" not in explicit:
            raise ConsensusError(f"tokenizer requires a model that is already loaded, got model={model or cls.model!r}")
        dependent_defaults: dict[str, Any] = {"k": cls.k - cls.second_k} if "second_model" in explicit else {}
        return cls(**dependent_defaults | explicit, explicit_fields=frozenset(explicit))

    def copy_for_model(self, name: str) -> Self:
        """Return these settings for a secondary model, such as an LLM judge."""
        loaded = self.loaded if name == self.model else None
        return replace(
            self,
            model=name,
            loaded=loaded,
            parent_model_count=self.model_count,
            explicit_fields=self.explicit_fields | {"model"},
        )

    def copy_for_second_model(self) -> Self:
        """Return the second model's settings: the same prompt and sampling, on its own backend."""
        assert self.second_model
        # If both models are local, they use the same backend.
        shares_backend = (
            not self.base_url and not self.second_base_url and self.backend in ("transformers", "vllm", "mock")
        )
        endpoint: dict[str, Any] = {
            "base_url": self.second_base_url,
            "backend": self.backend if shares_backend else "auto",
            "parent_engine": None if self.base_url else self.engine,
        }
        is_same_host = urlsplit(self.second_base_url or "")[:2] == urlsplit(self.base_url or "")[:2]
        key = self.key_variable if is_same_host else "SECOND_API_KEY"
        second_settings = replace(
            self.copy_for_model(self.second_model), **endpoint, key_variable=key, engine=None, chat=None
        )
        return replace(second_settings, second_model=None, second_base_url=None, debias=False)

    def __post_init__(self) -> None:
        if self.second_base_url and not self.second_model:
            raise ConsensusError("second_base_url requires second_model; set --second-model")
        if self.grounding_model and self.cluster != "nli":
            raise ConsensusError(f"grounding_model requires cluster='nli', got {self.cluster!r}")
        for setting in fields(self):
            value, minimum = getattr(self, setting.name), setting.metadata.get("minimum")
            if value is None:
                continue
            if (allowed := _get_literal_values(setting.type)) and value not in allowed:
                raise ConsensusError(f"{setting.name} must be one of {', '.join(allowed)}, got {value!r}")
            if minimum is not None and not (isinstance(value, int) and value >= minimum):
                raise ConsensusError(f"{setting.name} must be an integer of at least {minimum}, got {value!r}")
        if not (isinstance(self.k, int) and self.k >= 2):
            raise ConsensusError(f"k must be an integer of at least 2, got {self.k!r}; one sample agrees with itself")
        if max(self.k, self.second_k) > MAX_K:
            raise ConsensusError(f"k and second_k are limited to {MAX_K}, got {max(self.k, self.second_k)}")
        if not 0 < self.temperature < math.inf:
            raise ConsensusError(f"temperature must be in (0, inf), got {self.temperature}; 0 makes samples identical")
        for name in ("prompt_price", "completion_price"):
            if not 0 <= (price := getattr(self, name) or 0) < math.inf:
                raise ConsensusError(f"{name} must be a finite number of at least 0, got {price}")
        if not 0 < self.top_p <= 1:
            raise ConsensusError(f"top_p must be in (0, 1], got {self.top_p}")
        if self.top_k == 1:
            raise ConsensusError("top_k must be 0 (disabled) or at least 2, got 1; top_k=1 is greedy decoding")

    @property
    def model_count(self) -> int:
        """The number of distinct language models that may be loaded on this machine at the same time."""
        has_judge = (self.grader == "judge" or self.cluster == "llm") and self.judge_model not in (None, self.model)
        has_second = bool(self.second_model) and not self.second_base_url
        return self.parent_model_count or max(1, (0 if self.base_url else 1 + has_judge) + has_second)

    @property
    def truncation(self) -> Truncation:
        return Truncation(float(self.top_p), self.top_k)


def use_signature[**P](source: Callable[P, object]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the parameters of the dataclass `source`, for type checkers, `inspect` and `help`.

    The method still receives only the arguments that were passed, so it can tell them from defaults.
    """

    def apply_signature(initializer: Any) -> Any:
        initializer.__signature__ = inspect.signature(vars(source)["__init__"])
        options = [option for option in fields(cast(Any, source)) if option.metadata]
        help_text = "\n    ".join(f"{option.name}: {option.metadata['help']}" for option in options)
        initializer.__doc__ = (initializer.__doc__ or "").replace("**options: The fields of `Options`.", help_text)
        return initializer

    return apply_signature


def _get_literal_values(annotation: Any) -> tuple[str, ...]:
    literals = [part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal]
    return get_args(literals[0]) if literals else ()
