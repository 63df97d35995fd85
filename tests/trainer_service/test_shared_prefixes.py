"""Datums that share a prefix run it once, and get what they would get alone.

The trainer runs in the tests' own process, on one rank. `test_planning.py` covers which datums run together.
"""

import asyncio
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from samebits import prefix_tree
from samebits.program import Program
from samebits.serving.ranks import Ranks
from samebits.testing.synthetic import hashed, hashed_adapter, write_checkpoint
from samebits_client import AdamParams, SamplingParams
from samebits_client.data import IGNORED
from tests.support import tiny
from tests.support.assertions import assert_close, assert_same_logprobs, assert_same_tensors
from tests.support.data import tokens
from tests.support.marks import full
from tests.support.references import session_config
from tests.support.sessions import state_of
from tests.trainer_service.helpers import ON_GPU, as_the_only_rank, flat
from trainer_service.objectives import metrics
from trainer_service.parallel.layout import Layout
from trainer_service.parameters.config import VALUE_HEAD
from trainer_service.sessions import warm_up
from trainer_service.sessions.details import SessionDetails
from trainer_service.sessions.provenance import Present
from trainer_service.sessions.records import Datum, HiddenStates, RecordedSupport, SampledSpan, Work
from trainer_service.sessions.session import Session
from trainer_service.sessions.work import check_work
from trainer_service.worker.engine import Engine
from trainer_service.worker.stage import Stage

pytestmark = pytest.mark.parametrize(
    "native_kernels", ["fma", full("hopper"), pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

FAMILIES = ["qwen3", "qwen3.5-moe", "glm", "deepseek"]
FAMILIES += [full(name) for name in tiny.EVERY_FAMILY if name not in FAMILIES]

# The prompt is longer than an indexer's selection, and no fork is at the end of a block of keys or of an entry.
PROMPT = tokens(0, 75)
TURN = [*PROMPT, 250, *tokens(1, 21)]
TREE = [
    [*TURN, 251, *tokens(2, 9)],
    [*PROMPT, 252, *tokens(3, 30)],
    tokens(4, 20),  # shares nothing
    [*TURN, 253],  # forks for one token
    TURN,  # is a prefix of two others
    [*PROMPT, 252, *tokens(3, 30)],  # is a duplicate
    [*PROMPT[:33], 254, *tokens(5, 6)],
]


def distinct_prefixes(sequences):
    return len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


SHARED_TOKENS = sum(map(len, TREE)) - distinct_prefixes(TREE)


def datum(seed, sequence, **fields):
    """Return a datum whose targets are its next tokens, with random values in the fields that losses read."""
    rng = np.random.default_rng(seed)
    length = len(sequence)
    random_fields = {name: rng.normal(size=length) for name in ("advantages", "returns", "weights")}
    random_fields |= {name: rng.normal(size=length) / 10 - 6 for name in ("logprobs", "ref_logprobs")}
    return Datum(input_tokens=sequence, target_tokens=[*sequence[1:], 7 + seed], fields=random_fields | fields)


DATA = [datum(seed, sequence) for seed, sequence in enumerate(TREE)]


class Outcome(NamedTuple):
    outputs: np.ndarray  # the logprobs and values of every datum, end to end
    entropies: np.ndarray  # on a GPU, the order of their sums depends on the batch
    metrics: dict
    gradients: dict


class LocalTrainer:
    """One rank with a tiny model."""

    def __init__(self, folder, kernels):
        layout = Layout.checked(ranks=1, pp=1, cp=1, head_shards=1)
        self.engine = Engine(Program(str(folder), kernels), layout, teachers={}, token_budget=1024)
        self.ranks = Ranks(self.engine, hang_seconds=3600)

    def together(self, data, loss="cross_entropy", **settings):
        return asyncio.run(self._train([data], loss, **settings))

    def apart(self, data, loss="cross_entropy", **settings):
        """Send each datum in a call of its own, so that nothing is shared."""
        return asyncio.run(self._train([[each] for each in data], loss, **settings))

    async def _open(self, components):
        """Open a session in which every trained weight has a gradient."""
        program = self.engine.program
        config = session_config(components=components)
        weights = {}
        if not components:
            adapter = hashed_adapter(program.lora_targets, rank=4, seed=0, targets=[""])
            config = replace(config.starting_from(adapter), value_head=True)
            weights = adapter.tensors
            weights[f"{VALUE_HEAD}.lora_B"] = hashed("value head", [1, 4], spread=1, dtype=torch.float32)
        session = Session("test", config, self.ranks, SessionDetails())
        await session.open(weights, step=0)
        return session

    async def _train(self, calls, loss, *, options=None, components=()):
        session = await self._open(components)
        outputs = []
        entropies = [np.empty(0, np.float32)]
        total = {}
        for data in calls:
            work = Work(data=data, loss_fn=loss, loss_options=options or {}, include_entropy=loss != "value_loss")
            checked = check_work(work, self.engine, present=Present(), backward=True)
            result = await session.run(checked, turn=Mock())
            for output in result.outputs:
                outputs += [x for x in (output.logprobs, output.state_values) if x is not None]
                if output.entropy is not None:
                    entropies.append(output.entropy)
            metrics.merge(total, {name: x for name, x in result.metrics.items() if not name.endswith(":mean")})
        step = await session.optim_step(AdamParams(learning_rate=0, beta1=0))  # The first moment is then the gradient.
        assert step["step"] == 1
        state = await state_of(session)
        await session.close()
        gradients = {key: x for key, x in state.items() if key.endswith(".exp_avg")}
        return Outcome(np.concatenate(outputs), np.concatenate(entropies), total, gradients)


@pytest.fixture(scope="module")
def trainer_of(native_kernels, tmp_path_factory):
    """Gives the trainer of a family, which is loaded once."""
    trainers = {}

    def trainer(family):
        if family not in trainers:
            folder = write_checkpoint(tmp_path_factory.mktemp("model"), tiny.EVERY_FAMILY[family])
            trainers[family] = LocalTrainer(folder, native_kernels)
        return trainers[family]

    with as_the_only_rank(native_kernels, tmp_path_factory.mktemp("ranks")):
        yield trainer


def assert_as_if_apart(together, apart, *, shared_tokens):
    assert_same_logprobs(together.outputs, apart.outputs)
    assert together.entropies == pytest.approx(apart.entropies, rel=1e-6 if ON_GPU else 0, abs=0)
    assert apart.metrics["shared_tokens:sum"] == 0
    assert together.metrics == pytest.approx(
        apart.metrics | {"shared_tokens:sum": shared_tokens}, rel=1e-6 if ON_GPU else 1e-9
    )
    assert_close(flat(together.gradients), flat(apart.gradients), 0.02)
    for key, expected in apart.gradients.items():
        if expected.any():
            assert_close(together.gradients[key], expected, 0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_has_its_datums_own_bits_and_a_gradient_that_repeats_under_recomputation(
    trainer_of, family, monkeypatch
):
    trainer = trainer_of(family)
    together = trainer.together(DATA)
    assert_as_if_apart(together, trainer.apart(DATA), shared_tokens=SHARED_TOKENS)

    monkeypatch.setattr(Stage, "recomputes", property(fget=lambda stage: True, fset=Mock()), raising=False)
    recomputed = trainer.together(DATA)
    assert_same_logprobs(recomputed.outputs, together.outputs)
    assert_same_tensors(recomputed.gradients, together.gradients)


def test_a_long_prompt_is_shared_at_the_head_size_that_hopper_has_its_own_kernels_for(
    trainer_of, native_kernels, tmp_path
):
    trainer = LocalTrainer(write_checkpoint(tmp_path, tiny.QWEN3 | {"head_dim": 128}), native_kernels)
    prompt = tokens(6, 700)
    group = [datum(seed, [*prompt, 250 + seed, *tokens(seed, length)]) for seed, length in enumerate([150, 3, 70])]
    assert_as_if_apart(trainer.together(group), trainer.apart(group), shared_tokens=2 * 700)


def test_a_tree_may_be_worked_on_in_many_parts(trainer_of, native_kernels, monkeypatch):
    monkeypatch.setitem(prefix_tree._UNFOLDED_TOKENS, native_kernels.device.type, 150)
    trainer = trainer_of("qwen3.5-moe")
    other_prompt = tokens(6, 17)
    sequences = [*TREE, [*other_prompt, 1, 2], [*other_prompt, 2, 1]]
    data = [datum(seed, sequence) for seed, sequence in enumerate(sequences)]
    assert_as_if_apart(trainer.together(data), trainer.apart(data), shared_tokens=SHARED_TOKENS + len(other_prompt))


def test_a_group_that_is_larger_than_the_budget_shares_its_prompt(trainer_of, monkeypatch):
    trainer = trainer_of("qwen3")
    monkeypatch.setattr(trainer.engine, "token_budget", 128)
    prompt = tokens(0, 530)  # more than one piece of keys
    data = [datum(seed, [*prompt, 250 + seed, *tokens(seed, 40)]) for seed in range(3)]
    assert_as_if_apart(trainer.together(data), trainer.apart(data), shared_tokens=2 * len(prompt))


def test_the_turns_of_an_episode_run_as_its_last_one(trainer_of):
    trainer = trainer_of("qwen3")
    data = [datum(length, TURN[:length]) for length in (20, 97, 60)]
    assert_as_if_apart(trainer.together(data), trainer.apart(data), shared_tokens=20 + 60)


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("value_loss", {}),
        ("drgrpo", {"options": {"ratio": "sequence", "beta": 0.5}}),
        ("cross_entropy", {"components": ["mlp"]}),
    ],
    ids=["a critic", "a sequence ratio and a KL penalty", "full weights"],
)
def test_other_kinds_of_training_share_too(trainer_of, loss, settings):
    trainer = trainer_of("qwen3")
    together = trainer.together(DATA, loss, **settings)
    assert_as_if_apart(together, trainer.apart(DATA, loss, **settings), shared_tokens=SHARED_TOKENS)


def test_each_datum_is_distilled_from_its_own_teacher_states(trainer_of):
    def with_teacher(seed):
        states = hashed(f"teacher {seed}", [len(PROMPT), 72], spread=1).view(torch.int16).numpy().tobytes()
        return replace(datum(seed, PROMPT), teacher_hidden_states=HiddenStates(width=72, bfloat16=states))

    trainer = trainer_of("qwen3")
    data = [with_teacher(0), with_teacher(1)]
    together = trainer.together(data, "opd", options={"mode": "reverse"})
    assert_as_if_apart(together, trainer.apart(data, "opd", options={"mode": "reverse"}), shared_tokens=len(PROMPT))


def test_datums_may_score_a_shared_token_in_different_ways(trainer_of):
    plain = datum(0, PROMPT)
    support = RecordedSupport(sizes=[2], tokens=[PROMPT[11], 299])
    data = [
        replace(plain, sampled_spans=[SampledSpan(start=10, end=11, support=support)]),
        plain,
        replace(plain, sampled_spans=[SampledSpan(start=5, end=40, sampling=SamplingParams(temperature=0.5))]),
        replace(plain, sampled_spans=[SampledSpan(start=5, end=70, sampling=SamplingParams(presence_penalty=1))]),
        replace(plain, sampled_spans=[SampledSpan(start=30, end=70, sampling=SamplingParams(presence_penalty=1))]),
        replace(plain, target_tokens=tokens(9, len(PROMPT))),
        replace(plain, target_tokens=[IGNORED] * len(PROMPT)),
    ]
    trainer = trainer_of("qwen3")
    for ordered in (data, data[::-1]):
        assert_as_if_apart(trainer.together(ordered), trainer.apart(ordered), shared_tokens=6 * len(PROMPT))


def test_datums_without_any_target_share_too(trainer_of):
    unscored = [replace(each, target_tokens=[IGNORED] * len(each.input_tokens)) for each in DATA[:2]]
    trainer = trainer_of("qwen3")
    alone = datum(0, tokens(8, 1024))  # It fills a micro-batch, so that the others' has nothing to score.
    together = trainer.together([*unscored, alone])
    assert together.metrics["shared_tokens:sum"] == len(PROMPT)
    assert_same_tensors(together.gradients, trainer.together([alone]).gradients)


def test_tokens_with_different_recorded_experts_are_not_shared(trainer_of):
    experts = np.random.default_rng(0).uniform(size=(len(PROMPT), 3, 7)).argsort()[..., :3]
    changed = experts.copy()
    changed[40, 2] = (changed[40, 2] + 1) % 7
    recorded = [experts, None, changed, experts]
    data = [replace(datum(seed, PROMPT), routed_experts=ids) for seed, ids in enumerate(recorded)]
    trainer = trainer_of("qwen3.5-moe")
    together = trainer.together(data)
    assert together.metrics["differing_experts:sum"] > 0
    assert_as_if_apart(together, trainer.apart(data), shared_tokens=len(PROMPT) + 40)


@pytest.fixture
def backward_rows(native_kernels, monkeypatch):
    """The number of rows in each backward pass through an attention layer."""
    rows = []
    attend_backward = native_kernels.attend_backward

    def counted(grad, *arguments):
        rows.append(len(grad))
        return attend_backward(grad, *arguments)

    monkeypatch.setattr(native_kernels, "attend_backward", counted)
    return rows


def test_a_recomputed_layer_attends_only_once(trainer_of, native_kernels, monkeypatch):
    trainer = trainer_of("qwen3")
    attend = Mock(wraps=native_kernels.attend)
    monkeypatch.setattr(native_kernels, "attend", attend)
    monkeypatch.setattr(trainer.engine, "token_budget", 16)
    trainer.together([datum(0, PROMPT)])
    assert attend.call_count == tiny.QWEN3["num_hidden_layers"]


@pytest.mark.parametrize("loss", ["ppo", *map(full, ("importance_sampling", "cispo", "drgrpo", "sao"))])
def test_a_datum_without_advantages_has_no_backward_pass_and_loses_nothing(trainer_of, backward_rows, loss):
    trainer = trainer_of("qwen3")
    data = [datum(0, tokens(0, 30), advantages=np.zeros(30)), datum(1, tokens(1, 20))]
    together = trainer.together(data, loss)
    assert set(backward_rows) == {20}
    apart = trainer.apart(data, loss)
    assert set(backward_rows) == {20, 30}
    assert_as_if_apart(together, apart, shared_tokens=0)
    assert_same_tensors(together.gradients, apart.gradients)


def test_a_kl_penalty_trains_a_datum_without_advantages(trainer_of, backward_rows):
    data = [datum(0, tokens(0, 30), advantages=np.zeros(30)), datum(1, tokens(1, 20))]
    trainer_of("qwen3").together(data, "drgrpo", options={"beta": 0.5})
    assert set(backward_rows) == {50}


def test_a_call_without_any_advantage_still_leads_to_a_step(trainer_of):
    data = [datum(seed, tokens(seed, 20), advantages=np.zeros(20)) for seed in range(3)]
    outcome = trainer_of("qwen3").together(data, "ppo")
    assert outcome.metrics["tokens:sum"] == 60
    assert not flat(outcome.gradients).any()


@pytest.mark.parametrize("family", ["qwen3.5-moe", full("deepseek"), full("glm")])
def test_the_warm_up_trains_plain_sequences_and_trees_and_leaves_no_session(trainer_of, family, monkeypatch):
    trainer = trainer_of(family)
    monkeypatch.setattr(trainer.engine, "token_budget", 120)
    run = Mock(wraps=trainer.engine.run)
    monkeypatch.setattr(trainer.engine, "run", run)
    asyncio.run(warm_up.train_once(trainer.ranks))
    assert {"0/shared_lengths" in call.args[0] for call in run.call_args_list} == {False, True}
    assert not trainer.engine._sessions
