"""DeepSeek-V4's cache: its size, and its bits in a real sampler whose window pool is far shorter than a request."""

from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV4Config

from samebits.errors import UnsupportedError
from samebits.layers.compressed_cache import PAGE_SIZE
from samebits.models.deepseek_v4 import DeepseekV4
from samebits.sglang_plugin import server, window_pool
from samebits.testing.stack import Stack
from tests.end_to_end.test_speculation import FEW_TOKENS, assert_mixed_batch_is_exact, request
from tests.parity_service.gating import details, run_gate, statuses
from tests.support.paths import SUPPORT
from tests.support.speculating import DEVICE, NGRAM, serve

KIB = 1024
WINDOW_SLOTS = 512
SMALL_WINDOW_POOL = [
    "--context-length",
    1600,
    "--max-total-tokens",
    4096,
    "--swa-full-tokens-ratio",
    WINDOW_SLOTS / 4096,
]


@pytest.mark.parametrize("tokens", [128 * KIB, 1024 * KIB])
def test_the_published_layers_take_under_six_tenths_of_a_kib_for_a_token(tokens):
    config = DeepseekV4Config(compress_ratios=[0] + [4, 128] * 21, max_position_embeddings=4096)
    model = DeepseekV4(config, torch.device("meta"))
    shapes = model.cache_shapes
    flags = dict(flag.split("=") for flag in window_pool.default_flags(tokens))
    window_slots = int(tokens * float(flags["--swa-full-tokens-ratio"]))
    pool = SimpleNamespace(size=tokens, size_swa=window_slots, page_size=int(flags["--page-size"]))
    layers = window_pool.allocate(shapes, pool, torch.device("meta"))
    allocated = sum(x.nbytes for layer in layers for x in (layer.keys, layer.index_values, *layer.inputs.values()))

    shown = window_pool.config_fields(shapes)
    values_in_window = (shown["swa_head_dim"] + shown["swa_v_head_dim"]) * sum(shown["hybrid_layer_pattern"])
    set_aside = 2 * (tokens * (shown["head_dim"] + shown["v_head_dim"]) + window_slots * values_in_window)
    print(f"{set_aside / tokens / len(layers) / KIB:.3f} KiB for a token and layer")
    assert allocated < set_aside < 0.6 * KIB * tokens * len(layers)
    assert model.cache_bytes_per_token * tokens == pytest.approx(allocated, rel=0.01)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ({"page_size": 4}, "--page-size that is a multiple of 16"),
        ({"chunked_prefill_size": -1}, "--chunked-prefill-size -1 needs --swa-full-tokens-ratio 1"),
        ({"enable_hierarchical_cache": True}, "--enable-hierarchical-cache is refused"),
        ({"disable_hybrid_swa_memory": True}, "--disable-hybrid-swa-memory is refused"),
    ],
)
def test_flags_that_would_miss_its_buffers_are_refused(flag, message):
    defaults = dict.fromkeys(window_pool._REFUSED_FLAGS, False)
    defaults |= {"page_size": PAGE_SIZE, "chunked_prefill_size": 256, "swa_full_tokens_ratio": 0.5}
    with pytest.raises(UnsupportedError, match=message):
        window_pool.check_flags(SimpleNamespace(**defaults | flag))


@pytest.mark.parametrize(
    ("page_size", "chunk_size", "flags"),
    [
        (16, 256, []),
        (1, 50, ["--page-size=16", "--chunked-prefill-size=64"]),
        (24, None, ["--page-size=48"]),
        (16, -1, ["--swa-full-tokens-ratio=1"]),
    ],
)
def test_sizes_that_other_families_take_are_fitted_to_it(page_size, chunk_size, flags):
    assert window_pool.fitted_flags(page_size=page_size, chunk_size=chunk_size) == flags


def test_a_command_with_switches_that_it_cannot_use_runs_without_them_and_says_so(capsys):
    arguments = server._with_window_pool(["--enable-hierarchical-cache", "--tp-size=2", "--disable-hybrid-swa-memory"])
    assert arguments == [*window_pool.default_flags(None), "--tp-size=2"]
    assert "without --disable-hybrid-swa-memory and --enable-hierarchical-cache" in capsys.readouterr().err


def assert_long_requests_are_exact(served):
    """Each outgrows the window pool, by its prompt or by its output, and a second turn finds the first in the cache."""
    assert f"swa_layer_tokens={WINDOW_SLOTS}" in served.sampler.log.read_text()
    turns = [request(60, prompt=1203, max_tokens=50), request(61, prompt=9, max_tokens=530, logit_bias=FEW_TOKENS)]
    for turn in turns:
        (answer,) = served.generate([turn])
        history = [*turn.prompt, *answer.rollout.tokens]
        branches = served.generate([request(seed, prompt=[*history, seed], max_tokens=20) for seed in (7, 8)])
        served.assert_exact([answer, *branches])
        assert all(branch.meta["cached_tokens"] >= len(history) - 2 * PAGE_SIZE for branch in branches)

    # The window before this point has long been given to other tokens, though its entries are still cached.
    served.assert_exact(served.generate([request(62, prompt=[*turns[0].prompt[:700], 5])]))
    crowd = [request(seed, prompt=40 + 7 * seed, max_tokens=70) for seed in range(12)]
    served.assert_exact(served.generate(crowd))


@pytest.mark.full
def test_speculation_under_the_overlap_scheduler_outgrows_the_window_pool():
    options = {"command": [str(SUPPORT / "overlapped_sampler.py")]} if DEVICE == "cpu" else {}
    with Stack() as stack:
        served = serve(stack, "deepseek", *NGRAM, *SMALL_WINDOW_POOL, **options)
        assert_mixed_batch_is_exact(served)
        assert_long_requests_are_exact(served)


@pytest.mark.full
def test_plain_decoding_in_a_small_window_pool_passes_the_gates_probes_of_the_cache():
    probes = ["long-output", "warm-cache", "page-and-block-edges", "chunk-edges", "retraction"]
    with Stack() as stack:
        served = serve(stack, "deepseek", *SMALL_WINDOW_POOL)
        report = run_gate(served.sampler, served.model, device=DEVICE, probes=probes)
        assert set(statuses(report).values()) == {"passed"}, details(report)
