import pytest

from appliance.trainers.slime.stack.preinstalled import Preinstalled
from appliance.trainers.slime.stack.stack import Stack
from tests.trainers.slime.stack.small import SGLANG, python_of, small_pins


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    for name in ("APPLIANCE_SLIME_URL", "APPLIANCE_MEGATRON_URL", "APPLIANCE_STACK_PYTHON"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def pins(tmp_path_factory):
    return small_pins(tmp_path_factory.mktemp("small repositories"))


@pytest.fixture
def installation(tmp_path):
    return python_of(tmp_path / "their python", SGLANG)


@pytest.fixture
def site(installation):
    return installation[1]


@pytest.fixture
def stack(state, bwrap, pins, installation):
    return Stack(Preinstalled(installation[0]), pins)
