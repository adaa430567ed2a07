import os
from pathlib import Path

import pytest
from hypothesis import settings

from appliance.errors import ApplianceError
from appliance.gateway.template import ChatTemplate
from appliance.provision.bubblewrap import find_bubblewrap
from appliance.provision.model import model_folder
from appliance.recipe.loading import load_recipe
from appliance.sandbox.bubblewrap import BubblewrapRuntime
from appliance.sandbox.client import Limits
from tests.support.models import save_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def state(tmp_path_factory, shared_cache, monkeypatch):
    """An empty state folder. Only what is slow to build and never changes is shared between tests."""
    folder = tmp_path_factory.mktemp("state folder")
    (folder / "cache").symlink_to(shared_cache)
    monkeypatch.setenv("APPLIANCE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def bwrap():
    return find_bubblewrap() or missing("bubblewrap 0.11 or newer is missing; `bash launch.sh test` installs it.")


@pytest.fixture
def limits():
    return Limits(seconds=60, memory_bytes=256 << 20, output_bytes=1 << 20, processes=64)


@pytest.fixture
def runtime(state, bwrap, limits, tmp_path_factory):
    return BubblewrapRuntime(limits, tmp_path_factory.mktemp("scratch"), bwrap)


@pytest.fixture(scope="session")
def real_model() -> Path:
    try:
        return model_folder(load_recipe("starter").model, lambda *_: None)
    except ApplianceError as error:
        return missing(str(error))


@pytest.fixture(scope="session")
def tiny_model(real_model, tmp_path_factory) -> Path:
    """Random weights, with the real model's tokenizer."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny model"), "llama", real_model)


@pytest.fixture(scope="session")
def template(real_model):
    return ChatTemplate(real_model)
