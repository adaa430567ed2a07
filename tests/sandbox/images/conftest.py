import json
import uuid

import pytest

from appliance.sandbox.images.store import ImageStore
from appliance.utils import retry
from tests.sandbox.images.front import running_front
from tests.support.registry import layer, push, running_registry


@pytest.fixture(scope="session")
def address():
    with running_registry() as found:
        yield found


@pytest.fixture
async def front(address):
    async with running_front(address) as running:
        yield running


@pytest.fixture(autouse=True)
def own_settings(state, tmp_path, monkeypatch):
    """Nobody's real credentials are read, and back-off takes no time."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.0001)


@pytest.fixture
def docker_config(tmp_path):
    return lambda **content: (tmp_path / "config.json").write_text(json.dumps(content))


@pytest.fixture
def root(state):
    return state / "images"


@pytest.fixture
def store(state):
    return ImageStore()


@pytest.fixture
def pushed(address):
    """Pushes an image of layers, given as bytes or as mappings, under a new name."""

    def push_new(*layers, **options):
        blobs = [each if isinstance(each, bytes) else layer(each) for each in layers]
        return push(address, f"tests/{uuid.uuid4().hex}", "1", blobs, **options)

    return push_new
