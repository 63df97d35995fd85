"""The sampler that the tests of speculation and of grammars share."""

import httpx
import pytest

from samebits.testing.stack import Stack
from tests.support.paths import SUPPORT
from tests.support.speculating import DEVICE, NGRAM, serve


@pytest.fixture(scope="package")
def speculating():
    """The family with the most to get wrong: it has recurrent states, attention and experts. It overlaps its steps."""
    options = {"command": [str(SUPPORT / "overlapped_sampler.py")]} if DEVICE == "cpu" else {}
    with Stack() as stack:
        served = serve(stack, "qwen3.5-moe", *NGRAM, **options)
        info = httpx.get(f"{served.sampler.url}/server_info").json()
        assert not info["disable_overlap_schedule"]
        assert info["mamba_radix_cache_strategy"] == "extra_buffer"
        yield served
