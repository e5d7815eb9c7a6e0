"""Two checkpoints that have few files in common."""

import pytest

from tests.models.hub.checkpoints import GENERATING, checkpoint


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("writer"), "llama", GENERATING)
