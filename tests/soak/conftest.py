import functools

import pytest
from support.handlers import PYTHON
from traffic import Traffic, save_models


@pytest.fixture
def serve(berth, tmp_path):
    """Starts a server of every kind of model. Its `traffic` makes a load for it."""
    expected = save_models(tmp_path / "models")

    def start(*flags, env=None):
        usual = ["--default-model=affine", "--grpc-port=0", "--enable-management"]
        server = berth.serve(tmp_path / "models", *usual, *flags, env=PYTHON | (env or {}))
        server.traffic = functools.partial(Traffic, server, expected)
        return server

    return start
