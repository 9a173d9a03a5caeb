"""Load prompt templates and render them for a record."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from hashlib import blake2b
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import msgspec

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError, format_suggestion, summarize_error
from consensus.core.records import Message, Record
from consensus.core.requests import Prompt
from consensus.text.extraction.choices import CHOICE_LETTERS

_JINJA_ENVIRONMENT = jinja2.Environment(undefined=jinja2.StrictUndefined)
_JINJA_ENVIRONMENT.globals.clear()  # Copying the globals would take a third of the render time.
_DEFAULT_REPLAY_TOKENS = 256
_TOKEN_LIMIT_PARAMETERS = ("max_tokens", "max_completion_tokens")
_TEMPLATE_VARIABLES = ("question", "context", "choices", "answer", "answers", "samples")
_GENERATION_TEMPLATES = ("short", "cautious", "context", "sentence", "choice", "reasoning", "long")
_EVALUATION_TEMPLATES = {
    **{name: name for name in ("verbalized", "p_true", "p_true_kadavath", "p_true_brainstormed")},
    "would_answer": "cautious",
    "judge": "judge",
    "entails": "entails",
}
"""Maps each `prompt_for` key to the name of its built-in template file."""


class _TemplateSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Schema of a template file. docs/prompts.md describes the fields."""

    question: str
    instruction: str = ""
    cue: str = "Answer:"
    stop: str = "\n"
    max_tokens: int = 24
    examples: list[dict[str, Any]] = []


class _EvaluationTemplateSpec(_TemplateSpec, frozen=True, forbid_unknown_fields=True):
    """Schema of a template that evaluates an answer."""

    reply: str = ""
    follow_up: str = ""
    prefill: bool = False
    labels: list[list[str]] = []


class Template:
    def __init__(self, name: str, spec: _TemplateSpec) -> None:
        self.name = name
        self.shots = len(spec.examples)
        self.max_tokens = spec.max_tokens
        self.fingerprint = f"{name}:{blake2b(msgspec.json.encode(spec), digest_size=4).hexdigest()}"
        self._spec = spec
        try:
            self._require_variable("question", spec.question)
            self._question = _JINJA_ENVIRONMENT.from_string(spec.question)
            self._example_messages: list[Message] = []
            for example in spec.examples:
                self._example_messages += [
                    self._render_user_message(example),
                    Message(role="assistant", content=_get_example_reply(example)),
                ]
        except jinja2.TemplateError as error:
            raise ConsensusError(f"cannot render the prompt {name}: {summarize_error(error)}") from error

    def render_prompt(self, record: Record) -> Prompt | RowError:
        try:
            return self._build_prompt(
                record, record.extra | {name: getattr(record, name) for name in _TEMPLATE_VARIABLES}
            )
        except jinja2.TemplateError as error:
            return RowError(f"cannot render the prompt {self.name}: {summarize_error(error)}")

    def _build_prompt(self, record: Record, row: Mapping[str, Any]) -> Prompt:
        messages = [*self._example_messages, self._render_user_message(row)]
        return Prompt(messages, self.max_tokens, self._spec.cue, self._spec.stop, self.name, record)

    def _require_variable(self, field: str, text: str) -> None:
        if field not in jinja2.meta.find_undeclared_variables(_JINJA_ENVIRONMENT.parse(text)):
            raise ConsensusError(f"the prompt {self.name} never uses {{{{ {field} }}}} (in double braces)")

    def _render_user_message(self, row: Mapping[str, Any]) -> Message:
        options = list(zip(CHOICE_LETTERS, row.get("choices") or (), strict=False))
        text = self._question.render({"context": None, "choices": None, **row, "options": options})
        # The instruction goes in the first user message, because some chat templates reject a system message.
        prefix = "" if self._example_messages or not self._spec.instruction else f"{self._spec.instruction}\n\n"
        return Message(role="user", content=prefix + text)


class EvaluationTemplate(Template):
    def __init__(self, name: str, spec: _EvaluationTemplateSpec, is_custom: bool = False) -> None:
        super().__init__(name, spec)
        self.labels, self._prefill = spec.labels, spec.prefill
        self.version_suffix = f"+{self.fingerprint.partition(':')[2]}" if is_custom else ""
        """Appended to the version or name of each score or judge that uses a custom template."""
        if bool(spec.reply) != bool(spec.follow_up) or len(spec.labels) not in (0, 2):
            raise ConsensusError(f"the prompt {name} must have both reply and follow_up or neither, and 0 or 2 labels")
        try:
            if name not in ("cautious", "entails"):
                self._require_variable("answer", spec.question + spec.reply)
            turns = {"assistant": spec.reply, "user": spec.follow_up}
            self._follow_up_templates = {
                role: _JINJA_ENVIRONMENT.from_string(text) for role, text in turns.items() if text
            }
        except jinja2.TemplateError as error:
            raise ConsensusError(f"cannot render the prompt {name}: {summarize_error(error)}") from error

    def _build_prompt(self, record: Record, row: Mapping[str, Any]) -> Prompt:
        prompt = super()._build_prompt(record, row)
        follow_up_messages = [
            Message(role=role, content=template.render(row)) for role, template in self._follow_up_templates.items()
        ]
        return prompt._replace(
            messages=[*prompt.messages, *follow_up_messages],
            prefill=self._prefill,
            is_dialogue=bool(follow_up_messages),
        )


class ReplayTemplate:
    """Implements the template interface for a logged chat request, which is replayed unchanged."""

    name = fingerprint = "messages"
    shots = 0

    def __init__(self, max_tokens: int | None) -> None:
        self.max_tokens, self._has_explicit_limit = max_tokens or _DEFAULT_REPLAY_TOKENS, bool(max_tokens)

    def render_prompt(self, record: Record) -> Prompt | RowError:
        options = dict(record.request_options or {})
        for name in options.keys() & {"previous_response_id", "conversation", "prompt", "item_reference", "compaction"}:
            return RowError(f"cannot replay a request with {name}, since the provider stores part of its messages")
        logged_limits = [
            limit for name in _TOKEN_LIMIT_PARAMETERS if isinstance(limit := options.pop(name, None), int) and limit > 0
        ]
        # Truncated samples could not support the end of a long answer.
        limit = min([max(self.max_tokens, len(record.answer or "") // 2), *logged_limits])
        limit = self.max_tokens if self._has_explicit_limit else limit
        return Prompt(record.messages or (), limit, stop="\n\n", task=self.name, question=record, options=options)


@cache
def load_builtin_template(name: str) -> Template:
    return (
        Template(name, _load_builtin_spec(name, _TemplateSpec))
        if name in _GENERATION_TEMPLATES
        else load_builtin_evaluation_template(name)
    )


def load_evaluation_templates(settings: Settings) -> Callable[[str], EvaluationTemplate]:
    """Load the `prompt_for` files, and return a lookup from method or judge name to a custom or built-in template."""
    custom_templates = {}
    for name, file in (settings.prompt_for or {}).items():
        if name not in _EVALUATION_TEMPLATES:
            raise ConsensusError(
                f"there is no prompt for {name!r}{format_suggestion(name, list(_EVALUATION_TEMPLATES))}"
            )
        builtin_spec = _load_builtin_spec(_EVALUATION_TEMPLATES[name], _EvaluationTemplateSpec)
        defaults = {field: getattr(builtin_spec, field) for field in ("cue", "max_tokens", "stop", "labels")}
        custom_templates[name] = EvaluationTemplate(
            _EVALUATION_TEMPLATES[name], _load_spec(Path(file), defaults, _EvaluationTemplateSpec), is_custom=True
        )
    return lambda name: custom_templates.get(name) or load_builtin_evaluation_template(_EVALUATION_TEMPLATES[name])


@cache
def load_builtin_evaluation_template(name: str) -> EvaluationTemplate:
    return EvaluationTemplate(name, _load_builtin_spec(name, _EvaluationTemplateSpec))


def load_generation_template(default: str, settings: Settings) -> Template:
    """Load the built-in template `default` and apply the overrides in `settings`."""
    name, spec = default, _load_builtin_spec(default, _TemplateSpec)
    if settings.prompt is not None:
        name, spec = _resolve_spec(Path(settings.prompt), spec)
    examples = spec.examples
    if settings.examples is not None:
        examples = _parse_file(Path(settings.examples), msgspec.json.Decoder(dict).decode_lines)
    if settings.shots is not None and settings.shots > len(examples):
        raise ConsensusError(
            f"shots must be at most {len(examples)}, the number of examples in the prompt {name}, "
            f"got {settings.shots}; add examples with --examples"
        )
    max_tokens = settings.max_tokens or spec.max_tokens
    return Template(name, msgspec.structs.replace(spec, examples=examples[: settings.shots], max_tokens=max_tokens))


def _load_builtin_spec[S: _TemplateSpec](name: str, spec_type: type[S]) -> S:
    text = resources.files("consensus.prompts").joinpath(f"{name}.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), spec_type)


def _resolve_spec(path: Path, default: _TemplateSpec) -> tuple[str, _TemplateSpec]:
    if str(path) in _GENERATION_TEMPLATES:
        return str(path), _load_builtin_spec(str(path), _TemplateSpec)
    if not path.is_file():
        hint = format_suggestion(str(path), _GENERATION_TEMPLATES)
        raise ConsensusError(f"the prompt {str(path)!r} is neither a file nor built in{hint}")
    # The name excludes the path, so that moving the file does not change the fingerprint.
    return "custom", _load_spec(path, {"max_tokens": default.max_tokens, "stop": default.stop}, _TemplateSpec)


def _load_spec[S: _TemplateSpec](path: Path, defaults: Mapping[str, Any], spec_type: type[S]) -> S:
    def parse_spec(text: str) -> S:
        fields = tomllib.loads(text) if path.suffix == ".toml" else {"question": text.strip()}
        return msgspec.convert({**defaults, **fields}, spec_type)

    spec: S = _parse_file(path, parse_spec)
    return spec


def _parse_file(path: Path, parse: Any) -> Any:
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConsensusError(f"cannot read {path}: {summarize_error(error)}") from error


def _get_example_reply(example: Mapping[str, Any]) -> str:
    gold: Sequence[Any] = example.get("answers") or [None]
    reply = example.get("reply", example.get("answer", gold[0] if isinstance(gold, list) else gold))
    if reply is None:
        raise ConsensusError(f"each example must have a question and a reply or answer, got the keys {list(example)}")
    choices = example.get("choices") or []
    return CHOICE_LETTERS[choices.index(reply)] if reply in choices and "reply" not in example else str(reply)
