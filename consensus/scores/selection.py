"""Resolve the requested methods, and determine which of them each row can compute."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from consensus.core.errors import ConsensusError
from consensus.scores.evidence import COMPUTED_REQUIREMENTS, SAMPLING_REQUIREMENTS, Requirement
from consensus.scores.registry import Method, get_builtin_methods, resolve_method


class ScoringPlan(NamedTuple):
    """The methods that remain to be computed for a row, and their requirements."""

    evidence_methods: tuple[Method, ...] = ()
    model_methods: tuple[Method, ...] = ()
    requirements: frozenset[Requirement] = frozenset()


class MethodSelection:
    def __init__(
        self, methods: Any, required: Sequence[str] | None = None, version_suffixes: Mapping[str, str] | None = None
    ) -> None:
        """Resolve `methods`, and add the `required` methods of a policy, if any.

        `version_suffixes` identifies the custom prompt of each method that has one.
        """
        specs = _parse_method_specs(methods)
        self.selects_all = "all" in specs
        resolved = [resolve_method(entry) for entry in specs if entry != "all"]
        custom_methods = {entry.name: entry for entry in resolved if not entry.is_builtin}
        if any(custom_methods.get(entry.name, entry).function is not entry.function for entry in resolved):
            raise ConsensusError(f"methods must have unique names, got {[entry.name for entry in resolved]}")
        self.method_by_name = dict(
            sorted((get_builtin_methods() | custom_methods).items(), key=lambda item: -item[1].priority)
        )
        for name in self.method_by_name.keys() & (version_suffixes or {}):
            self.method_by_name[name] = replace(
                self.method_by_name[name],
                version=f"{self.method_by_name[name].version}{(version_suffixes or {})[name]}",
            )
        for name in set(required or ()) - self.method_by_name.keys():
            raise ConsensusError(
                f"the policy requires the custom score {name}; pass it as --methods MODULE:{name} or its directory"
            )
        self.requested_names = list(dict.fromkeys([*(entry.name for entry in resolved), *(required or ())]))
        self.sufficient_names = None if specs else required
        """A stored row that has these scores needs no further computation."""
        standard_names = [
            name for name, entry in self.method_by_name.items() if not entry.on_request or name in self.requested_names
        ]
        names = standard_names if self.selects_all else self.requested_names
        if not specs and (required is None or SAMPLING_REQUIREMENTS & self._collect_requirements(names)):
            names = [name for name, entry in self.method_by_name.items() if entry.default or name in names]
        # `confidence` requires an `about_answer` method, and entropies rate only the samples.
        if names and not any(self.method_by_name[name].about_answer for name in names):
            names = [
                *names,
                "agreement" if Requirement.CLUSTERS in self._collect_requirements(names) else "string_agreement",
            ]
        self.methods = [self.method_by_name[name] for name in names]
        self.requirements = self._collect_requirements(names)
        self.needs_samples = bool(SAMPLING_REQUIREMENTS & self.requirements)
        self.explicitly_needs_samples = bool(SAMPLING_REQUIREMENTS & self._collect_requirements(self.requested_names))
        self.get_plan = cache(self._build_plan)

    def validate_requirements(self, available_sets: set[frozenset[Requirement]]) -> list[str]:
        """Raise `ConsensusError` if no row can compute a requested method. Return notes on those that `all` skips."""
        skipped: dict[str, list[str]] = {}
        for method in self.methods:
            missing_lists = (
                sorted(requirement.value for requirement in method.requirements - COMPUTED_REQUIREMENTS - available)
                for available in available_sets
            )
            missing = min(missing_lists, key=len, default=[])
            if missing and method.name in self.requested_names:
                raise ConsensusError(
                    f"the method {method.name} needs {missing[0]}, which no input row provides under these settings"
                )
            if missing and self.selects_all:
                skipped.setdefault(missing[0], []).append(method.name)
        return [f"left out {', '.join(names)}, for lack of {requirement}" for requirement, names in skipped.items()]

    def _build_plan(self, available: frozenset[Requirement], stored: frozenset[str] = frozenset()) -> ScoringPlan:
        if stored and self.sufficient_names is not None and stored.issuperset(self.sufficient_names):
            return ScoringPlan()
        methods = [
            method
            for method in self.methods
            if method.requirements <= available | COMPUTED_REQUIREMENTS and method.name not in stored
        ]
        if Requirement.PARAGRAPHS in available and not self.selects_all:  # Long answers are clustered only on request.
            methods = [
                method
                for method in methods
                if Requirement.CLUSTERS not in method.requirements or method.name in self.requested_names
            ]
        evidence_methods, model_methods = (
            tuple(method for method in methods if method.asks == asks) for asks in (False, True)
        )
        return ScoringPlan(
            evidence_methods, model_methods, self._collect_requirements(method.name for method in methods)
        )

    def _collect_requirements(self, names: Iterable[str]) -> frozenset[Requirement]:
        return frozenset(requirement for name in names for requirement in self.method_by_name[name].requirements)


def _parse_method_specs(methods: Any) -> list[Any]:
    specs = (
        methods.split(",")
        if isinstance(methods, str)
        else [methods]
        if callable(methods) or isinstance(methods, Path)
        else methods or ()
    )
    return list(filter(None, (spec.strip() if isinstance(spec, str) else spec for spec in specs)))
