import pytest
import torch.distributed as dist

from samebits.kernels import select
from samebits.serving import rank_process
from samebits_client import ServiceClient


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        rank_process.join(kernels, f"file://{tmp_path_factory.mktemp('ranks')}/rendezvous")
        yield kernels
        dist.destroy_process_group()
