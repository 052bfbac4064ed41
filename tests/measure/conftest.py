import pytest


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("tensorize.measure.benchmark.SECONDS_EACH", 0.01)
    monkeypatch.setattr("tensorize.measure.profile._SECONDS", 0.01)
