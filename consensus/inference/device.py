"""Device and dtype selection, and Hugging Face Hub access."""

import gc
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from consensus.core.errors import ConsensusError, summarize_error

_FLOAT16_OVERFLOW_PATTERN = re.compile(r"gemma|glm|t5")
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|MemoryError", re.IGNORECASE)
_NOT_FOUND_ERRORS = (RepositoryNotFoundError, EntryNotFoundError, HFValidationError, FileNotFoundError)
_HUB_OPTION_NAMES = ("revision", "token", "trust_remote_code", "cache_dir", "subfolder", "local_files_only")


def select_device(name: str | None = None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ConsensusError(
            f"device must be an available torch device, got {name!r}: {summarize_error(error)}"
        ) from error


def count_gpus() -> int:
    """Return the CUDA device count without initializing CUDA, so that vLLM can still fork its workers."""
    return torch.cuda.device_count()


def release_device_memory() -> None:
    """Return the memory of unreferenced models to the accelerator's driver, for other processes to use."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def select_dtype(device: torch.device, name: str | None = None, model_type: str = "") -> torch.dtype:
    """Return the dtype `name`, or by default half precision if `device` has it natively. Emulation is slower."""
    if name is not None:
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if device.type == "cpu":
        return torch.bfloat16 if has_cpu_bfloat16() else torch.float32
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if _FLOAT16_OVERFLOW_PATTERN.search(model_type) else torch.float16


def format_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def has_cpu_avx2() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


def has_cpu_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _create_hidden_progress_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars until the block exits.

    A setting is restored only by the block that changed it, so overlapping blocks in several threads leave no trace.
    """
    import transformers

    with disable_progress_bars(), ExitStack() as restore:
        if (verbosity := transformers.logging.get_verbosity()) < transformers.logging.ERROR:
            restore.callback(transformers.logging.set_verbosity, verbosity)
            transformers.logging.set_verbosity_error()
        if (hook := transformers.logging.set_tqdm_hook(_create_hidden_progress_bar)) is not _create_hidden_progress_bar:
            restore.callback(transformers.logging.set_tqdm_hook, hook)
        yield


@contextmanager
def convert_loading_errors(name: str) -> Iterator[None]:
    """Convert any exception while the model `name` loads to a one-line `ConsensusError` that states its cause."""
    try:
        with disable_progress_bars():
            yield
    except ConsensusError:
        raise
    except Exception as error:
        summary = summarize_error(error)
        if _OUT_OF_MEMORY_PATTERN.search(summary):
            detail = f": out of memory; free the device, or use more devices or a smaller model ({summary})"
        elif _is_not_found(error) or (Path(name).is_dir() and not Path(name, "config.json").exists()):
            detail = f"; expected a Hugging Face name or a directory with config.json ({summary})"
        else:
            detail = f": {summary}"
        raise ConsensusError(f"cannot load the model {name!r}{detail}") from error


def _is_not_found(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes reports a missing repository or file."""
    return error is not None and (isinstance(error, _NOT_FOUND_ERRORS) or _is_not_found(error.__cause__))


@contextmanager
def wrap_model_loading(name: str) -> Iterator[None]:
    """Silence transformers while the model `name` loads, and convert errors with `convert_loading_errors`."""
    with convert_loading_errors(name), silence_transformers():
        yield


def load_sentence_encoder(name: str, device: str | None) -> Any:
    from sentence_transformers import SentenceTransformer

    with wrap_model_loading(name):
        return SentenceTransformer(name, device=str(select_device(device)))


def load_cross_encoder(name: str, device: str | None) -> Any:
    from sentence_transformers import CrossEncoder

    with wrap_model_loading(name):
        return CrossEncoder(name, device=str(select_device(device)))


def select_hub_options(engine: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the `engine` options that select Hub files, which also apply to the tokenizer and the config."""
    options = {"token" if name == "hf_token" else name: value for name, value in (engine or {}).items()}  # vLLM's name.
    return {name: value for name, value in options.items() if name in _HUB_OPTION_NAMES}


def check_missing_weights(name: str, loading_info: Mapping[str, Any]) -> None:
    """Raise `ConsensusError` for missing weights, which transformers would initialize randomly with a warning."""
    if missing := sorted(loading_info["missing_keys"]):
        raise ConsensusError(f"model {name!r} is missing {len(missing)} of the required weights, such as {missing[0]}")


def read_model_config(name: str, engine: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the model's config, or an empty dict if it is unreadable. Loading the model then reports the error."""
    import transformers

    with suppress(OSError, ValueError):
        return dict(transformers.PreTrainedConfig.get_config_dict(name, **select_hub_options(engine))[0])
    return {}


def resolve_revision(name: str, engine: Mapping[str, Any] | None = None) -> str:
    """Return a Hub model's commit hash or, for a directory, a hash of the last MiB of each weight file."""
    options = select_hub_options(engine)
    options.pop("trust_remote_code", None)
    subfolder = Path(options.get("subfolder") or "")
    if not Path(name).is_dir():
        with convert_loading_errors(name):
            return Path(hf_hub_download(name, "config.json", **options)).parents[len(subfolder.parts)].name
    digest, directory = blake2b(digest_size=20), Path(name, subfolder)
    for path in sorted([*directory.glob("*.safetensors"), *directory.glob("*.bin")]):
        with path.open("rb") as weights:
            weights.seek(max(0, path.stat().st_size - 2**20))
            digest.update(weights.read())
    return digest.hexdigest()
