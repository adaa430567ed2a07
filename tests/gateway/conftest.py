from functools import cache

import pytest

from appliance.gateway.tokens.template import ChatTemplate
from tests.support.templates import model_with_template


@pytest.fixture(scope="session")
def model_of(real_model, tmp_path_factory):
    return cache(lambda name: model_with_template(tmp_path_factory.mktemp(name), real_model, name))


@pytest.fixture(scope="session")
def template_of(model_of):
    return cache(lambda name, **options: ChatTemplate(model_of(name), **options))
