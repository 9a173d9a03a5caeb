"""An estimator's models. Each is loaded, and its libraries are imported, on first use."""

import dataclasses
import logging
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from consensus.backends import select_backend
from consensus.backends.base import Backend, LocalBackend
from consensus.core.config import MULTILINGUAL_NLI, Settings
from consensus.core.records import Record
from consensus.data.templates import load_evaluation_templates
from consensus.pipeline.request_batcher import RequestBatcher
from consensus.semantics.judge import Judge
from consensus.semantics.judges import create_judge
from consensus.semantics.judges.llm import LLMJudge
from consensus.semantics.judges.nli import NLIJudge
from consensus.text.language import is_non_english

log = logging.getLogger("consensus")

_SIMILARITY_MODEL = "cross-encoder/stsb-roberta-large"
_MAX_REQUEST_THREADS = 1024
_BACKEND_PROPERTIES = ("backend", "grading_backend")


@dataclasses.dataclass
class ResourceRequirements:
    """The models that a set of rows requires."""

    prompt_fingerprints: set[str] = dataclasses.field(default_factory=set)
    """The fingerprints of the templates that rows will be sampled with."""
    needs_self_evaluation: bool = False
    needs_judge: bool = False
    needs_grader: bool = False
    needs_second_model: bool = False
    needs_feature_extractor: bool = False
    """Whether a learned score will be computed."""

    @property
    def uses_backend(self) -> bool:
        return bool(self.prompt_fingerprints) or self.needs_self_evaluation


class _SharedModels:
    """The judges and auxiliary models that the pools of several language models share."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.loading_lock, self.batcher = settings, threading.Lock(), RequestBatcher()
        self.request_threads = ThreadPoolExecutor(_MAX_REQUEST_THREADS)
        self.feature_extractors: dict[object, Backend] = {}
        self.get_template = load_evaluation_templates(settings)
        self._create_judges()

    def _create_judges(self) -> None:
        settings = self.settings
        self.selected_judge = judge = create_judge(settings)
        self.selected_entailment_judge = (
            judge if judge.tells_entailment and not judge.compares_raw_samples else NLIJudge.from_settings(settings)
        )
        backend = judge.backend if isinstance(judge, LLMJudge) else None
        self.judge_backend = backend if isinstance(backend, LocalBackend) else None
        """The LLM judge's local backend. It also answers or grades, if it runs the model for that."""
        is_default = settings.cluster == "nli" and "nli_model" not in settings.explicit_fields
        self.multilingual_judge = NLIJudge(MULTILINGUAL_NLI, settings.device, settings.dtype) if is_default else None

    def release_models(self) -> None:
        """Drop every reference to a loaded model. Judges hold theirs, so unloaded judges replace them."""
        self.feature_extractors.clear()
        for name in ("judge", "entailment_judge", "cross_encoder"):
            vars(self).pop(name, None)
        self._create_judges()

    @cached_property
    def second_model_pool(self) -> ModelPool:
        return ModelPool(self.settings.copy_for_second_model(), self)

    @cached_property
    def judge(self) -> Judge:
        return _load_component(self.selected_judge)

    @cached_property
    def entailment_judge(self) -> Judge:
        return (
            self.judge
            if self.selected_entailment_judge is self.selected_judge
            else _load_component(self.selected_entailment_judge)
        )

    @cached_property
    def cross_encoder(self) -> Any:
        from consensus.inference.device import load_cross_encoder

        return load_cross_encoder(_SIMILARITY_MODEL, self.settings.device)


class ModelPool:
    """One language model and its judges. An attribute named `selected_*` may not have been loaded yet."""

    def __init__(self, settings: Settings, shared: _SharedModels | None = None) -> None:
        self.settings, self._backend_lock, self.scoring_lock = settings, threading.RLock(), threading.Lock()
        self._is_primary = shared is None
        self._shared = shared = shared or _SharedModels(settings)
        self.loading_lock, self.batcher, self._feature_extractors = (
            shared.loading_lock,
            shared.batcher,
            shared.feature_extractors,
        )
        self.get_template, self.request_threads = shared.get_template, shared.request_threads
        has_builtin_model = settings.backend != "auto" and not self.selected_backend.accepts_model
        self.has_explicit_model = has_builtin_model or "model" in settings.explicit_fields
        """Whether the user chose the model. The default model must never assess another model's answers."""

    @property
    def selected_judge(self) -> Judge:
        return self._shared.selected_judge

    @property
    def selected_entailment_judge(self) -> Judge:
        return self._shared.selected_entailment_judge

    def close(self) -> None:
        """Free every loaded model. Each is loaded again on its next use."""
        with self.loading_lock:
            for backend in self._get_loaded_backends():
                backend.close()
            self._shared.release_models()
            for pool in filter(None, (self, self.second_model_pool)):
                for name in ("selected_backend", *_BACKEND_PROPERTIES):
                    vars(pool).pop(name, None)
            if "torch" in sys.modules:
                from consensus.inference.device import release_device_memory

                release_device_memory()

    def check_health(self) -> None:
        """Raise `ConsensusError` if a loaded backend has failed permanently."""
        for backend in self._get_loaded_backends():
            backend.check_health()

    def _get_loaded_backends(self) -> list[Backend]:
        pools = filter(None, (self, self.second_model_pool))
        backends = [vars(pool)[name] for pool in pools for name in _BACKEND_PROPERTIES if name in vars(pool)]
        if self._shared.judge_backend and "judge" in vars(self._shared):
            backends.append(self._shared.judge_backend)
        return list({id(backend): backend for backend in backends}.values())

    def copy_for_model(self, name: str) -> ModelPool:
        """Return a pool for another model on the same server, which shares this pool's judges."""
        return ModelPool(self.settings.copy_for_model(name), self._shared)

    @property
    def second_model_pool(self) -> ModelPool | None:
        return self._shared.second_model_pool if self.settings.second_model else None

    def load_feature_extractor(self, name: str, chat: bool | None) -> Backend:
        """Return a local model that exposes hidden states, reusing the answering model if it matches."""
        primary_backend = self.selected_backend if name == self.settings.model else None
        if primary_backend and primary_backend.supports_hidden_states and chat in (None, self.backend.chat):
            return primary_backend
        if (name, chat) not in self._feature_extractors:
            shared = {setting: getattr(self.settings, setting) for setting in ("device", "dtype", "seed")}
            if primary_backend and not primary_backend.is_remote:  # A private model needs its token here too.
                from consensus.inference.device import select_hub_options

                hub_options = select_hub_options(self.settings.engine)
                shared["engine"] = {option: value for option, value in hub_options.items() if option != "revision"}
            local = Settings.from_options(model=name, chat=chat, backend="transformers", **shared)
            self._feature_extractors[name, chat] = _load_component(select_backend(local))
        return self._feature_extractors[name, chat]

    def load_adapter(self, base_backend: Any, adapter_directory: Path) -> Backend:
        """Return a copy of a local model with a LoRA adapter. It shares the base weights and does not modify them."""
        if adapter_directory not in self._feature_extractors:
            from consensus.inference.lora import load_adapted_model

            network, tokenizer = load_adapted_model(base_backend.engine, base_backend.settings, adapter_directory)
            self._feature_extractors[adapter_directory] = _load_component(
                select_backend(Settings.from_options(model=network, tokenizer=tokenizer, chat=False))
            )
        return self._feature_extractors[adapter_directory]

    def get_backend_lock(self, is_concurrent: bool) -> AbstractContextManager[Any]:
        """Return the lock that serializes backend calls, or a no-op context if `is_concurrent`."""
        return nullcontext() if is_concurrent else self._backend_lock

    def get_judge_lock(self) -> AbstractContextManager[Any]:
        """Return the lock to hold while the judge runs: the backend's, if they may share a thread-unsafe model."""
        backend = self._shared.judge_backend
        return self.get_backend_lock(backend is None or backend.batches_continuously)

    def can_use_model(self, sampled_by: str | None) -> bool:
        """Return whether this pool's model may assess, or generate samples for, an answer from `sampled_by`."""
        return self.has_explicit_model or sampled_by == self.settings.model

    def select_judge(self, record: Record) -> Judge:
        """The default NLI model is English-only, so other languages get a lazily loaded multilingual one."""
        if self._shared.multilingual_judge:
            foreign = is_non_english(record.question)
            if foreign is None and record.meta.get("answer") == "user":
                foreign = is_non_english(record.answer or "")
            if foreign:
                return self._shared.multilingual_judge
        return self.selected_judge

    def get_judge_models(self, requirements: ResourceRequirements) -> dict[str, str]:
        """Return the names of the local models that will compare or grade answers, by setting."""
        by_entailment = requirements.needs_grader and self.settings.grader != "judge"
        grading = self.selected_entailment_judge.models if by_entailment else {}
        return (self.selected_judge.models if requirements.needs_judge else {}) | grading

    @cached_property
    def selected_backend(self) -> Backend:
        judge_backend = self._shared.judge_backend
        if self._is_primary and judge_backend and judge_backend.model == self.settings.model:
            return judge_backend
        return select_backend(self.settings)

    @cached_property
    def backend(self) -> Backend:
        backend = _load_component(self.selected_backend)
        log.info(f"using {backend.model} on the {backend.name} back end")
        return backend

    @property
    def batches_continuously(self) -> bool:
        """Whether the backend is loaded, and lets concurrent calls join its running batch."""
        return "backend" in vars(self) and self.backend.batches_continuously

    @property
    def can_overlap(self) -> bool:
        """Whether generation can run concurrently with a model-based judge."""
        return "backend" in vars(self) and self.backend.concurrent and not self.selected_judge.is_lexical

    @cached_property
    def grading_backend(self) -> Backend:
        name = self.settings.judge_model
        if name is None or name == self.settings.model:
            return self.backend
        if self._shared.judge_backend and self.settings.chat is None and not self.batches_continuously:
            return _load_component(self._shared.judge_backend)
        return _load_component(select_backend(dataclasses.replace(self.settings.copy_for_model(name), chat=None)))

    @property
    def judge(self) -> Judge:
        return self._shared.judge

    @property
    def entailment_judge(self) -> Judge:
        return self._shared.entailment_judge

    def compute_similarities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        scores: list[float] = self._shared.cross_encoder.predict(pairs, show_progress_bar=False).tolist()
        return scores


def _load_component[T: (Backend, Judge)](component: T) -> T:
    component.load()
    return component
