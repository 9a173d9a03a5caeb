import pytest

from consensus import ConsensusError
from consensus.scores.evidence import Requirement
from consensus.scores.selection import MethodSelection


def get_method_names(selection):
    return [method.name for method in selection.methods]


def test_selection_includes_answer_level_method():
    assert get_method_names(MethodSelection("degree,p_true")) == ["degree", "p_true"]
    assert get_method_names(MethodSelection("degree")) == ["degree", "string_agreement"]


def test_token_only_policy_selects_no_sample_methods():
    assert get_method_names(MethodSelection(None, ["sequence_probability"])) == ["sequence_probability"]
    assert "agreement" in get_method_names(MethodSelection(None, ["support"]))


def test_requested_method_needs_one_eligible_row():
    selection = MethodSelection("sequence_probability")
    assert selection.validate_requirements({frozenset(), frozenset({Requirement.ANSWER_LOGPROBS})}) == []
    with pytest.raises(ConsensusError, match="log-probabilities"):
        selection.validate_requirements({frozenset()})
