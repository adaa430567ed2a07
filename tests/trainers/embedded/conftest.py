import threading

import pytest

from appliance.trainers.embedded.worker.sampler import Sampler
from tests.support.models import ARCHITECTURES, save_tiny_model


@pytest.fixture(scope="session", params=list(ARCHITECTURES))
def any_model(request, real_model, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model") / request.param, request.param, real_model)


@pytest.fixture
def start_sampler():
    stopping, threads = threading.Event(), []

    def start(settings):
        sampler = Sampler(settings)
        threads.append(threading.Thread(target=sampler.serve, args=(stopping,)))
        threads[-1].start()
        return sampler

    yield start
    stopping.set()
    for thread in threads:
        thread.join()
