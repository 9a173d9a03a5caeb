from statistics import fmean

import pytest

from consensus import Estimator, MockBackend
from consensus.backends import select_backend
from consensus.core.config import Settings


@pytest.mark.parametrize("accuracy", [0.0, 0.3, 0.9, 1.0])
def test_accuracy_matches_parameter(accuracy):
    backend = MockBackend(accuracy)
    rows = [{"question": f"Q{n}?", "answers": ["Lima"]} for n in range(2000)]
    records = Estimator(backend=backend, cluster="exact").score(rows)
    assert fmean(record.correct for record in records) == pytest.approx(accuracy, abs=0.03)
    errors = [record.confidence_by["agreement"] - backend.chance(record.question) for record in records]
    assert fmean(errors) == pytest.approx(0, abs=0.02)


def test_auto_selects_server_or_transformers():
    assert select_backend(Settings.from_options(base_url="http://127.0.0.1:1/v1")).name == "openai"
    assert select_backend(Settings.from_options(device="cpu")).name == "transformers"
