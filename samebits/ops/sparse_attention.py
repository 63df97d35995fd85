"""Sparse attention, in which all heads of a row attend to one short list of keys.

In DeepSeek Sparse Attention (DSA, from DeepSeek-V3.2), a small *indexer* scores every earlier key, and only the best
are listed. GLM-5.2 and DeepSeek-V4 both build on it. This module finds a sequence's keys in the KV cache, selects the
best, and attends to them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from samebits.batch import Batch
from samebits.kernels.interface import Kernels
from samebits.kernels.records import KeyLocations, SelectedKeys

# These tune only memory and speed.
_CHUNK_SCORES = {"cpu": 1 << 22, "cuda": 1 << 27}  # how many of the indexer's scores are held at once
_CHUNK_SCORE_GRADIENTS = {"cpu": 1 << 22, "cuda": 1 << 28}  # how many gradients of attention's scores are held at once
_KEY_MULTIPLE = 64  # cuBLAS is tens of times slower on odd sizes

_LOWEST_INT64 = -(2**63)


class SharedByAllRows(nn.Identity):
    """Marks a tensor that other rows read, such as the keys that all heads share.

    Context parallelism hooks an all-gather onto it. So its output has a row for every row of `batch.sequences`, even
    where its input has only this rank's.
    """


def key_locations(batch: Batch, *, all_ranks: bool = False) -> KeyLocations:
    """Return where each of this rank's rows finds its sequence's keys, or with `all_ranks`, where every row does."""
    sequences = batch.sequences
    positions = sequences.positions
    row_numbers = torch.arange(len(positions), device=positions.device)

    if sequences.page_table is None or sequences.table_rows is None:
        # The sequences are whole, and a key's slot is its row in the batch.
        rows = slice(None) if all_ranks else batch.rows
        sequence_starts = row_numbers - positions
        return KeyLocations(
            positions=positions[rows],
            origins=sequence_starts[rows],
            page_table=None,
            position_bound=sequences.position_bound,
        )

    table_rows = sequences.table_rows
    if sequences.starts is not None:  # otherwise each row is a sequence of its own, as in decode
        sequence_of_row = torch.searchsorted(sequences.starts[1:], row_numbers, right=True)
        table_rows = table_rows[sequence_of_row]
    return KeyLocations(
        positions=positions,
        origins=table_rows,
        page_table=sequences.page_table,
        position_bound=sequences.position_bound,
    )


class CacheColumns(NamedTuple):
    """A place in a KV cache that all heads share. Each layer has two buffers there, which it uses as it likes."""

    layer: int
    buffer: int  # KEY_BUFFER or VALUE_BUFFER


KEY_BUFFER = 0
VALUE_BUFFER = 1


def with_past(batch: Batch, x: Tensor, place: CacheColumns) -> Tensor:
    """Write x [rows, size] to the KV cache, and return all that the cache holds in those columns, as [slots, size].

    Without a cache there is no past, so the result is x itself.
    """
    if batch.cache is None:
        return x
    buffer = batch.cache.layer(place.layer)[place.buffer]
    columns = buffer[:, 0, : x.shape[1]]
    columns[batch.cache.slots] = x
    return columns


def _row_chunks(rows: int, *, values_per_row: int, budget: int) -> Iterator[slice]:
    height = max(1, budget // values_per_row)
    for start in range(0, rows, height):
        yield slice(start, start + height)


def _ranking(scores: Tensor, key_numbers: Tensor) -> Tensor:
    """Return distinct int64 that order keys by their float32 score, with the earlier key higher among equals.

    torch's top-k breaks ties as it likes, so it must never see one.
    """
    bits = (scores + 0.0).view(torch.int32)  # adding 0 turns -0 into +0
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # a negative float's bits rise as its value falls
    return (ordered_bits.long() << 32) + (len(key_numbers) - key_numbers)


def select(
    kernels: Kernels, queries: Tensor, weights: Tensor, keys: Tensor, locations: KeyLocations, step: int, most: int
) -> Tensor:
    """Return the positions of each row's `most` best keys, in rising order and padded with -1, as int32.

    A key's score is the sum over the indexer's heads of `relu(query . key) * weight`, from `queries`
    [rows, heads, size], float32 `weights` [rows, heads] and `keys` [slots, size]. A key stands at the last of every
    `step` positions.
    """
    rows = len(queries)
    key_count = locations.position_bound // step
    key_numbers = torch.arange(key_count, device=keys.device)
    visible_counts = (locations.positions[:, None] + 1) // step

    if key_count <= most:  # every key is taken, so none needs a score
        chosen = key_numbers.expand(rows, key_count)
    else:
        chosen = key_numbers.new_empty(rows, most)
        for chunk in _row_chunks(rows, values_per_row=key_count, budget=_CHUNK_SCORES[keys.device.type]):
            chunk_locations = replace(locations, positions=locations.positions[chunk], origins=locations.origins[chunk])
            ranking = _ranking(
                kernels.indexer_scores(queries[chunk], weights[chunk], keys, chunk_locations, step), key_numbers
            )
            ranking.masked_fill_(key_numbers >= visible_counts[chunk], _LOWEST_INT64)
            chosen[chunk] = ranking.topk(most, sorted=False).indices.sort().values

    positions = (chosen + 1) * step - 1
    return positions.masked_fill_(chosen >= visible_counts, -1).int()


class _ListedKeys(NamedTuple):
    """The keys that any row of a chunk lists."""

    slots: Tensor  # [distinct keys]
    keys: Tensor  # [distinct keys, padded with zeros, size]
    unlisted: Tensor  # bool [rows, padded keys]: those that a row does not attend to


def _listed_keys(keys: Tensor, slots: Tensor) -> _ListedKeys:
    """Gather the keys that `slots` [rows, most] lists, so that dense matmuls can work on them."""
    without_padding = slots.where(slots >= 0, slots[:, :1])  # a row's first slot is never padding
    distinct_slots, columns = without_padding.unique(return_inverse=True)
    gathered = functional.pad(keys[distinct_slots], (0, 0, 0, -len(distinct_slots) % _KEY_MULTIPLE))
    unlisted = keys.new_ones(len(slots), len(gathered), dtype=torch.bool).scatter_(1, columns, value=False)
    return _ListedKeys(slots=distinct_slots, keys=gathered, unlisted=unlisted)


class _SparseAttention(Function):
    """Saves its inputs, its output and the log-sum-exp, from which the softmax can be made again.

    The lists are large, so they are saved as a tensor too, which activation checkpointing can then drop.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, sinks: Tensor | None, kernels: Kernels, selected: SelectedKeys
    ) -> Tensor:
        ctx.sinks = None if sinks is None else sinks.detach()
        out, log_sum_exp = kernels.attend_sparse(queries, keys, selected)
        ctx.kernels = kernels
        ctx.scale = selected.scale
        ctx.save_for_backward(queries, keys, out, log_sum_exp, selected.slots)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Takes a few rows at a time, against all keys that any of them lists. So no float is added atomically."""
        kernels: Kernels = ctx.kernels
        queries, keys, out, log_sum_exp, slots = ctx.saved_tensors
        rows, heads, value_size = out.shape
        grad = grad.contiguous()
        grad_queries = torch.empty_like(queries)
        grad_keys = keys.new_zeros(keys.shape, dtype=torch.float32)
        grad_sinks = torch.zeros_like(ctx.sinks) if ctx.needs_input_grad[2] else None

        for chunk in _row_chunks(
            rows, values_per_row=heads * len(keys), budget=_CHUNK_SCORE_GRADIENTS[keys.device.type]
        ):
            listed = _listed_keys(keys, slots[chunk])
            q = queries[chunk].flatten(0, 1)  # [rows x heads, size]
            grad_out = grad[chunk].flatten(0, 1)  # [rows x heads, value_size]
            out_dot_grad = (grad_out.float() * out[chunk].flatten(0, 1)).sum(1)
            probabilities, grad_scores = kernels.sparse_attention_gradients(
                grad_out, q, listed.keys, listed.unlisted, log_sum_exp[chunk].flatten(), out_dot_grad, ctx.scale
            )
            grad_queries[chunk] = kernels.backward_matmul(grad_scores, listed.keys, q.dtype).unflatten(0, (-1, heads))

            # A key's leading columns are also its value, so they get a second gradient.
            grad_listed = kernels.weight_gradient(grad_scores, q)
            grad_listed[:, :value_size] += kernels.weight_gradient(probabilities, grad_out)
            grad_keys[listed.slots] += grad_listed[: len(listed.slots)]

            if grad_sinks is not None:  # A sink is a score, in base 2, whose value is zero.
                sink_probabilities = (ctx.sinks - log_sum_exp[chunk]).exp2()
                grad_sinks -= math.log(2) * (sink_probabilities * out_dot_grad.view(-1, heads)).sum(0)
        return grad_queries, grad_keys.bfloat16(), grad_sinks, None, None


def attend(kernels: Kernels, queries: Tensor, keys: Tensor, listed: SelectedKeys) -> Tensor:
    """Attend from `queries` [rows, heads, size] to listed `keys` [slots, size]. Return [rows, heads, value_size]."""
    return _SparseAttention.apply(queries, keys, listed.sinks, kernels, listed)
