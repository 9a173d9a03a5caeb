import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from consensus import ConsensusError
from consensus.backends import select_backend
from consensus.core.config import Settings
from consensus.inference.device import convert_loading_errors, resolve_revision

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def get_loading_message(error, cause=None, name="org/model"):
    with pytest.raises(ConsensusError) as raised, convert_loading_errors(name):
        raise error from cause
    return str(raised.value)


def test_only_a_missing_model_is_blamed_on_its_name(tmp_path):
    hint = "expected a Hugging Face name or a directory"
    assert hint in get_loading_message(OSError("no such model"), LocalEntryNotFoundError("not cached"))
    assert hint in get_loading_message(ValueError("Unrecognized model"), name=str(tmp_path))
    assert (
        get_loading_message(TypeError("unexpected keyword")) == "cannot load the model 'org/model': unexpected keyword"
    )


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), MemoryError()])
def test_out_of_memory_is_named(error):
    message = get_loading_message(error)
    assert "'org/model': out of memory" in message
    assert "Hugging Face" not in message


@pytest.mark.parametrize("subfolder", ["", "checkpoints/last"])
def test_revision_is_read_from_the_configured_cache(tmp_path, subfolder):
    repository = tmp_path / "models--org--private"
    for path, content in {"refs/v2": COMMIT, f"snapshots/{COMMIT}/{subfolder}/config.json": "{}"}.items():
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).write_text(content)
    engine = {"cache_dir": str(tmp_path), "local_files_only": True, "revision": "v2", "subfolder": subfolder}
    settings = Settings.from_options(model="org/private", backend="transformers", engine=engine)
    assert select_backend(settings).revision == COMMIT


@pytest.mark.parametrize("option", ["token", "hf_token"])
def test_revision_lookup_sends_the_token(monkeypatch, option):
    monkeypatch.setattr("consensus.inference.device.hf_hub_download", lambda _, file, token: f"{token}/{file}")
    assert resolve_revision("org/private", {option: "secret", "trust_remote_code": True, "dtype": "auto"}) == "secret"
