"""Tool results from earlier turns."""

import pytest

from consensus import Estimator

HISTORY = [
    {"role": "user", "content": "Where is my parcel?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "track_parcel", "arguments": '{"city": "Turin"}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "The parcel for Turin was sent with the courier DHL."},
    {"role": "assistant", "content": "It is on its way."},
]


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "answer", "is_confident"),
    [
        ("What is the capital of Spain?", "Madrid", True),
        ("Which river flows through Turin?", "The Po", True),
        ("Which courier was it again?", "DHL", True),
        ("Which courier was it again?", "FedEx", False),
    ],
)
def test_earlier_result_counts_only_where_relevant(nli_judge, question, answer, is_confident):
    row = {"messages": [*HISTORY, {"role": "user", "content": question}], "answer": answer, "samples": [answer] * 3}
    [record] = Estimator(cluster=nli_judge).score([row])
    assert (record.confidence > 0.5) == is_confident
