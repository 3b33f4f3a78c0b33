"""The manual's recipe for adding a provider: an entry in the table is enough."""

from dataclasses import replace

import pytest

import genloop
from genloop.providers import discovery
from genloop.providers.table import PROVIDERS, UNKNOWN_PLUGIN
from support import fresh_model

NAME = "gemma2-oga-gqa"


@pytest.fixture
def new_provider(monkeypatch):
    capabilities = replace(UNKNOWN_PLUGIN.capabilities, name="new")
    entry = replace(
        UNKNOWN_PLUGIN, capabilities=capabilities, ort_name="NewProvider", install_hint="its wheel"
    )
    monkeypatch.setitem(PROVIDERS, "new", entry)
    return entry


def test_one_that_is_absent_says_what_to_install(new_provider):
    with pytest.raises(genloop.ProviderError, match="new provider is not available.*its wheel"):
        fresh_model(NAME, provider="new")
    assert "cpu" in [device.provider.name for device in discovery.devices_to_try("auto", 0, None)]


def test_one_that_is_built_into_onnxruntime_opens(new_provider, monkeypatch):
    monkeypatch.setattr(discovery.ort, "get_available_providers", lambda: ["NewProvider"])
    (device,) = discovery.devices_to_try("new", 1, None)
    assert (device.ort_name, device.forced_options) == ("NewProvider", {"device_id": "1"})
