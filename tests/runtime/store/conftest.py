import pytest
from huggingface_hub import constants

from genloop_models.source import hub_client
from mock_hub import MockHub


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """These tests delete things, so each has a cache folder and a Hub cache of its own."""
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch):
    server = MockHub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.close()


@pytest.fixture
def silence(hub, monkeypatch):
    """Return a function that makes the Hub stop answering."""

    def fall_silent():
        hub.is_silent = True
        monkeypatch.setattr(hub_client, "TIMEOUT", 0.05)
        monkeypatch.setattr(hub_client, "TIMEOUT_IF_DOWNLOADED", 0.05)

    return fall_silent
