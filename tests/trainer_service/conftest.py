import pytest

from samebits.kernels import select
from samebits_client import ServiceClient
from tests.trainer_service.helpers import as_the_only_rank


@pytest.fixture
def start(adapters):
    """Starts sessions from an adapter that is not zero, so that every LoRA weight has a gradient."""

    def start_session(server, **settings):
        client = ServiceClient(server.address)
        digest = client.upload_adapter(adapters["all"])
        return client.create_lora_training_client(adapter_digest=digest, seed=0, **settings)

    return start_session


@pytest.fixture(scope="module")
def kernels_in_a_group(tmp_path_factory):
    """Makes the tests' own process a trainer's only rank."""
    kernels = select("auto")
    with as_the_only_rank(kernels, tmp_path_factory.mktemp("ranks")):
        yield kernels
