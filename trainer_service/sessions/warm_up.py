"""Trains on made-up data before a GPU trainer serves, so that no caller waits for its kernels to compile.

Triton compiles a kernel for each kind of layer, LoRA rank and range of sizes, and keeps it on disk. So this covers the
default rank, and the kinds of micro-batch that most calls have. A CPU's kernels are compiled at install time.
"""

import logging
import time
from dataclasses import asdict

import numpy as np

from samebits.batch import TOKEN_BUDGETS
from samebits.errors import SamebitsError
from samebits.serving.ranks import Ranks
from samebits_client import AdamParams, SamplingParams
from trainer_service.parameters.config import DEFAULT_ALPHA, LM_HEAD, SessionConfig
from trainer_service.parameters.masters import trainable_keys
from trainer_service.sessions import dispatch
from trainer_service.sessions.provenance import Present
from trainer_service.sessions.records import Datum, SampledSpan, Work
from trainer_service.sessions.work import check_work
from trainer_service.worker.engine import Engine

_log = logging.getLogger(__name__)

_SESSION = "warm-up"
_ADAPTED_LAYERS = 4  # In every family, the first so many have each kind of attention and MLP.
_CONFIG = SessionConfig(
    rank=32,
    alpha=DEFAULT_ALPHA,
    target_modules=[LM_HEAD, *(f"layers.{layer}" for layer in range(_ADAPTED_LAYERS))],
    seed=0,
    value_head=False,
    frozen_module_patterns=[],
    token_mean=True,
    rank_stabilised=False,
)
_GROUP_SIZE = 3


def _calls(rows: int, vocabulary: int) -> list[Work]:
    """Return a long sequence, two shorter ones, and a large and a small group. Each has at most so many rows."""
    rng = np.random.default_rng(0)

    def supervised(length: int) -> Datum:
        tokens = rng.integers(vocabulary, size=length + 1)
        return Datum(input_tokens=tokens[:-1], target_tokens=tokens[1:])

    def group(length: int, sampling: SamplingParams) -> list[Datum]:
        prompt = rng.integers(vocabulary, size=length + 1)
        span = SampledSpan(start=length, end=2 * length, sampling=sampling)
        fields = {"advantages": [1.0] * (2 * length), "logprobs": [0.0] * (2 * length)}
        rollouts = [np.concatenate([prompt, rng.integers(vocabulary, size=length)]) for _ in range(_GROUP_SIZE)]
        return [
            Datum(input_tokens=tokens[:-1], target_tokens=tokens[1:], fields=fields, sampled_spans=[span])
            for tokens in rollouts
        ]

    part = max(1, rows // (2 * _GROUP_SIZE))
    return [
        Work(data=[supervised(rows)], loss_fn="cross_entropy"),
        Work(data=[supervised(max(1, rows // 2)) for _ in range(2)], loss_fn="cross_entropy"),
        Work(data=group(part, SamplingParams()), loss_fn="importance_sampling"),
        Work(data=group(max(1, part // 2), SamplingParams(top_p=0.95)), loss_fn="ppo"),
    ]


async def _train(ranks: Ranks[Engine], work: Work) -> None:
    """Run a call on the ranks. It passes no `Session`, so that its tokens are in none of the server's counters."""
    checked = check_work(work, ranks.engine, present=Present(), backward=True)
    arguments = {"session": _SESSION, "loss": work.loss_fn, "loss_options": {}, "include_entropy": False}
    results = dispatch.run(ranks, "run", datums=checked.datums, has_gradient=checked.has_gradient, arguments=arguments)
    async for _ in results:
        pass


async def train_once(ranks: Ranks[Engine]) -> None:
    """Take one whole step in a session of its own, and close that."""
    program = ranks.engine.program
    rows = min(ranks.engine.token_budget, TOKEN_BUDGETS["cuda"], program.model.context_length)
    await ranks.all("open", session=_SESSION, config=_CONFIG.to_manifest(), new=True)
    try:
        for work in _calls(rows, program.model.vocabulary):
            await _train(ranks, work)
        await ranks.all("commit", session=_SESSION, parts=list(trainable_keys(_CONFIG, program)), divided=True)
        await ranks.all("step", session=_SESSION, adam=asdict(AdamParams()), tokens=rows)
    finally:
        await ranks.all("close", session=_SESSION)
        await ranks.all("release_memory")


async def warm_up(ranks: Ranks[Engine]) -> None:
    """Compile a GPU's kernels. If that fails, as for want of memory, the trainer serves all the same."""
    if ranks.engine.program.kernels.device.type != "cuda":
        return
    _log.info("compiling the GPU kernels, unless they are cached")
    start = time.monotonic()
    try:
        await train_once(ranks)
    except SamebitsError as error:
        _log.warning("the warm-up failed, so the first calls will compile their kernels: %s", error)
    else:
        _log.info("the warm-up took %.0f s", time.monotonic() - start)
