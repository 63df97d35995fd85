"""Which of a call's datums run together."""

import time

import numpy as np
import pytest
import torch

from samebits.batch import TOKEN_BUDGETS, pack
from samebits.prefix_tree import PrefixTree
from trainer_service.parallel.layout import Layout
from trainer_service.sessions import planning


def datum(*parts):
    return {"input_tokens": torch.from_numpy(np.concatenate(parts)), "routed_experts": torch.zeros(0, 0, 0)}


def run_of(token, length):
    return np.full(length, token)


def group(number, *, prompt, completion, size=8):
    return [datum(run_of(number, prompt), run_of(1000 + member, completion)) for member in range(size)]


def plan(datums, *, budget=4096, ranks=1, pp=1, cp=1, has_gradient=None, device="cpu", spread=True):
    layout = Layout.checked(ranks=ranks, pp=pp, cp=cp, head_shards=1)
    return planning.plan(
        datums,
        has_gradient=has_gradient or [True] * len(datums),
        layout=layout,
        token_budget=budget,
        device=device,
        spread=spread,
    )


def rows_of(steps):
    return [[micro_batch.rows for micro_batch in step.micro_batches] for step in steps]


@pytest.mark.parametrize("budget", TOKEN_BUDGETS.values())
def test_a_group_on_a_long_prompt_shares_it_beyond_the_default_budget(budget):
    (step,) = plan(group(0, prompt=4096, completion=512), budget=budget)
    assert rows_of([step]) == [[4096 + 8 * 512]]
    assert step.recompute


def test_a_short_prompt_is_run_again_where_that_saves_recomputation():
    steps = plan(group(0, prompt=256, completion=256, size=16))
    assert rows_of(steps) == [[4096], [512]]
    assert not any(step.recompute for step in steps)


def test_a_huge_group_is_cut_into_micro_batches_of_a_bounded_size():
    for step in plan(group(0, prompt=4096, completion=512, size=200)):
        assert step.micro_batches[0].rows <= 4608 + 4 * 4096
    for step in plan(group(0, prompt=1000, completion=1, size=2000)):
        assert len(step.micro_batches[0].indices) * 1001 <= 33 * 4096


@pytest.mark.parametrize("layout", [{"ranks": 2}, {"ranks": 2, "pp": 2}])
def test_groups_stay_whole_unless_a_rank_would_be_idle(layout):
    one = group(0, prompt=900, completion=100)
    other = group(1, prompt=900, completion=100)
    interleaved = [each for both in zip(one, other, strict=True) for each in both]
    assert rows_of(plan(interleaved, **layout)) == [[1700, 1700]]
    assert rows_of(plan(one, **layout)) == [[1300, 1300]]


@pytest.mark.parametrize("layout", [{"ranks": 3}, {"ranks": 2, "pp": 2}, {"ranks": 16, "pp": 2}])
def test_a_call_that_is_not_spread_has_the_micro_batches_of_one_rank(layout):
    datums = [each for number in range(9) for each in group(number, prompt=100 * number + 1, completion=50, size=5)]

    def micro_batches(steps):
        return [planned for step in steps for planned in step.micro_batches if planned.indices]

    assert micro_batches(plan(datums, budget=1000, spread=False, **layout)) == micro_batches(plan(datums, budget=1000))


def test_nothing_is_shared_under_context_parallelism():
    assert rows_of(plan(group(0, prompt=90, completion=10), ranks=2, cp=2)) == [[800]]


def test_datums_with_only_a_few_tokens_in_common_are_packed_by_their_lengths():
    lengths = np.random.default_rng(0).integers(1, 30, size=200) * 10
    datums = [datum(run_of(1, 3), run_of(2 + index, length - 3)) for index, length in enumerate(lengths)]
    micro_batches = [step.micro_batches[0] for step in plan(datums, budget=256)]
    assert [micro_batch.indices for micro_batch in micro_batches] == pack(lengths.tolist(), 256)
    assert not any(any(micro_batch.shared_lengths) for micro_batch in micro_batches)


def test_a_datum_without_a_gradient_stays_with_its_group_only_if_it_shares_most_of_its_tokens():
    datums = [
        *group(0, prompt=90, completion=10, size=3),
        *group(1, prompt=30, completion=70, size=2),
        *group(2, prompt=90, completion=10, size=2),
    ]
    steps = plan(datums, has_gradient=[False, True, False, True, False, False, False])
    found = {step.backward: sorted(step.micro_batches[0].indices) for step in steps}
    assert found == {True: [0, 1, 2, 3], False: [4, 5, 6]}


@pytest.mark.parametrize("seed", range(20))
def test_in_a_random_forest_every_datum_runs_once_on_rows_that_hold_its_own_tokens(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(3, size=40)]
    for _ in range(30):
        parent = sequences[rng.integers(len(sequences))]
        kept = parent[: rng.integers(1, len(parent) + 1)]
        sequences.append(np.concatenate([kept, rng.integers(3, size=rng.choice([0, 1, 30]))]))
    has_gradient = (rng.uniform(size=len(sequences)) < 0.7).tolist()
    steps = plan([datum(each) for each in sequences], budget=100, ranks=1 + seed % 3, has_gradient=has_gradient)

    seen = []
    for step in steps:
        for planned in filter(lambda planned: planned.indices, step.micro_batches):
            seen += planned.indices
            assert step.backward or not any(has_gradient[index] for index in planned.indices)
            members = [sequences[index] for index in planned.indices]
            tree = PrefixTree(list(map(len, members)), planned.shared_lengths, torch.device("cpu"))
            tokens = np.concatenate(members)
            assert tree.row_count == planned.rows
            assert np.array_equal(tokens[tree.own_tokens][tree.token_rows], tokens)
    assert sorted(seen) == list(range(len(sequences)))


def test_ten_times_the_datums_take_about_ten_times_as_long_to_plan():
    def seconds(groups):
        datums = [each for number in range(groups) for each in group(number, prompt=256, completion=256)]
        times = []
        for _ in range(3):
            start = time.process_time()
            plan(datums)
            times.append(time.process_time() - start)
        return min(times)

    assert seconds(1000) < 30 * seconds(100)


def test_a_gpu_fills_its_micro_batches_where_that_repeats_few_rows():
    def rows(device, **lengths):
        datums = [each for number in range(3) for each in group(number, **lengths)]
        steps = plan(datums, device=device)
        assert sorted(index for step in steps for index in step.micro_batches[0].indices) == list(range(24))
        return rows_of(steps)

    assert rows("cpu", prompt=256, completion=256) == [[2304]] * 3
    assert rows("cuda", prompt=256, completion=256) == [[4096], [3072]]
    assert rows("cuda", prompt=1024, completion=150) == [[2224]] * 3
