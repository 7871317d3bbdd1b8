import pytest

from truestep.loader import pace


@pytest.fixture
def small_batches_too(monkeypatch):
    """Tests use batches so small that they would otherwise be left to the dataset."""
    monkeypatch.setattr(pace, "_fewest", lambda plan, singly: 0)
