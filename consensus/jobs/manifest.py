"""The run manifest: the values that must match for rows to be written to the same output."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Any

from consensus.backends.base import Backend
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements

_EXCLUDED_SETTINGS = {
    "batch_size",
    "concurrency",
    "device",
    "base_url",
    "second_base_url",
    "engine",
    "backend",
    "encoding",
    "split",
}


def build_settings_manifest(model_pool: ModelPool) -> dict[str, Any]:
    """Return the manifest fields that come from settings. Files are identified by checksum, so they may be moved."""
    settings = model_pool.settings
    names = [field.name for field in fields(settings) if field.metadata and field.name not in _EXCLUDED_SETTINGS]
    values = {name: getattr(settings, name) for name in names}
    for name in ("prompt", "examples", "policy"):
        if isinstance(values.get(name), str | Path) and (path := Path(values[name])).is_file():
            values[name] = f"a file with checksum {hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
    values["prompt_for"] = {
        name: model_pool.get_template(name).fingerprint for name in settings.prompt_for or ()
    } or None
    model = model_pool.selected_backend.model if model_pool.has_explicit_model else settings.model
    return values | {"model": model, "revision": (settings.engine or {}).get("revision")}


def build_model_manifest(
    model_pool: ModelPool, backend: Backend | None, requirements: ResourceRequirements
) -> dict[str, Any]:
    """Return the manifest fields that require inspecting the models. They are checked only if rows are pending."""
    manifest: dict[str, Any] = {
        f"the prompt {prompt.partition(':')[0]}": prompt for prompt in requirements.prompt_fingerprints
    }
    if backend:
        manifest |= {"backend": backend.name} | backend.get_provenance()
    for setting, model in model_pool.get_judge_models(requirements).items():
        from consensus.inference.device import resolve_revision

        engine = model_pool.settings.engine if setting == "judge_model" else None
        manifest[f"the revision of {setting}"] = resolve_revision(model, engine)
    return manifest
