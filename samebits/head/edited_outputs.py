"""The logit edits of outputs that were sampled earlier, for the trainer and for replay.

The sampler keeps a count for every token of the vocabulary, and adds to it step by step. Here all steps of an output
are scored at once, so each row's counts are worked out from the output itself. That is done for one chunk of rows at a
time, and only for the few tokens that the chunk's edits touch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from samebits.distributed.group import Group
from samebits.head.edits import Bias, Edits, Forbidden, Index, Penalties
from samebits.kernels.records import to_device
from samebits_client import SamplingParams, TokenMasks
from samebits_client.token_masks import NO_MASK, expand_bitmask

# In a batch of named tensors, every name that belongs to the edits starts with this.
PREFIX = "edit_"
IS_EDITED = (
    f"{PREFIX}rows"  # bool [rows]: whether the row drew one of the outputs' tokens. They come in the same order.
)

_NOT_EDITED = -1  # as a row's place
_NO_PENALTIES = (0.0, 0.0, 1.0)


class Output(NamedTuple):
    """The tokens that one request sampled, and its settings, which have passed `check_recorded_edits`."""

    params: SamplingParams
    tokens: Sequence[int] | NDArray[np.int64]
    masks: TokenMasks | None = None  # the only tokens that could be drawn in each token's place; they have been checked


def _tensor(values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=dtype))


def _end_to_end(lists: Sequence[ArrayLike], dtype: DTypeLike = np.int64) -> Tensor:
    arrays = [np.asarray(values, dtype=dtype) for values in lists]
    return _tensor(np.concatenate(arrays) if arrays else [], dtype)


@dataclass(frozen=True, kw_only=True)
class OutputTable:
    """Outputs with their edits. No field holds an offset, so two tables join by concatenating each field."""

    penalties: Tensor  # float32 [outputs, 3]: frequency, presence and repetition
    min_new_tokens: Tensor  # [outputs]
    lengths: Tensor  # [outputs]
    tokens: Tensor  # [sum of the lengths]: the outputs, end to end
    bias_sizes: Tensor  # [outputs]
    bias_tokens: Tensor  # [sum of those sizes]
    bias_values: Tensor  # float32, of the same shape
    suppressed_sizes: Tensor  # [outputs]
    suppressed_tokens: Tensor  # [sum of those sizes]: the tokens that `min_new_tokens` holds back
    mask_indices: Tensor  # [sum of the lengths]: each token's mask among those of its output, or -1
    mask_counts: Tensor  # [outputs]
    mask_sizes: Tensor  # [sum of those counts]
    mask_bytes: Tensor  # uint8 [sum of those sizes]: the masks, still compressed, end to end

    @staticmethod
    def of(outputs: Sequence[Output]) -> "OutputTable":
        """Make the table, on the host. The penalties and the bias round to float32 here."""
        settings = [output.params for output in outputs]
        penalties = [(each.frequency_penalty, each.presence_penalty, each.repetition_penalty) for each in settings]
        biases = [each.logit_bias or {} for each in settings]
        suppressed = [each.suppressed_token_ids if each.min_new_tokens else () for each in settings]
        records = [output.masks or TokenMasks([], [NO_MASK] * len(output.tokens)) for output in outputs]
        masks = [mask for record in records for mask in record.masks]
        return OutputTable(
            penalties=_tensor(penalties, np.float32).reshape(len(outputs), len(_NO_PENALTIES)),
            min_new_tokens=_tensor([each.min_new_tokens for each in settings]),
            lengths=_tensor([len(output.tokens) for output in outputs]),
            tokens=_end_to_end([output.tokens for output in outputs]),
            bias_sizes=_tensor([len(bias) for bias in biases]),
            bias_tokens=_end_to_end([list(bias.keys()) for bias in biases]),
            bias_values=_end_to_end([list(bias.values()) for bias in biases], np.float32),
            suppressed_sizes=_tensor([len(tokens) for tokens in suppressed]),
            suppressed_tokens=_end_to_end(suppressed),
            mask_indices=_end_to_end([record.indices for record in records]),
            mask_counts=_tensor([len(record.masks) for record in records]),
            mask_sizes=_tensor([len(mask) for mask in masks]),
            mask_bytes=_tensor(np.frombuffer(b"".join(masks), np.uint8), np.uint8),
        )

    @staticmethod
    def from_fields(field_named: Callable[[str], Tensor]) -> "OutputTable":
        """Make a table of the tensor that this function gives for each field's name."""
        return OutputTable(**{field.name: field_named(field.name) for field in fields(OutputTable)})

    def gathered(self, group: Group) -> "OutputTable":
        """All-gather the ranks' tables into one."""
        lengths = group.numbers(*(len(tensor) for tensor in vars(self).values()))
        lengths_by_name = dict(zip(vars(self), lengths, strict=True))
        return OutputTable.from_fields(lambda name: group.gather(getattr(self, name), lengths_by_name[name]))


def to_tensors(outputs: Sequence[Output], is_edited: NDArray[np.bool_]) -> dict[str, Tensor]:
    """Return the named tensors that describe a batch's edits. Those of two batches join by concatenation."""
    table = {PREFIX + name: tensor for name, tensor in vars(OutputTable.of(outputs)).items()}
    return {IS_EDITED: torch.from_numpy(is_edited), **table}


@dataclass(frozen=True, kw_only=True)
class EditedOutputs:
    """Tells the head the edits of each of its rows."""

    table: OutputTable
    places: Tensor  # int64 [rows]: where in `table.tokens` the row's own token is, or -1 for a row without edits

    @staticmethod
    def from_tensors(
        tensors: Mapping[str, Tensor], device: torch.device, rows: NDArray[np.bool_] | slice = slice(None)
    ) -> "EditedOutputs | None":
        """Read what `to_tensors` made, for these of the batch's rows. A batch without edits gives None."""
        if IS_EDITED not in tensors:
            return None
        is_edited = tensors[IS_EDITED].numpy()
        places = np.where(is_edited, is_edited.cumsum() - 1, _NOT_EDITED)
        return EditedOutputs(
            table=OutputTable.from_fields(lambda name: to_device(tensors[PREFIX + name], device)),
            places=to_device(_tensor(places[rows]), device),
        )

    @staticmethod
    def none(rows: int, device: torch.device) -> "EditedOutputs":
        """Say that so many rows have no edits. A rank without any must still join the others' all-gather."""
        empty = OutputTable.of([])
        return EditedOutputs(
            table=OutputTable.from_fields(lambda name: getattr(empty, name).to(device)),
            places=torch.full((rows,), _NOT_EDITED, device=device),
        )

    def gathered(self, group: Group, row_counts: Sequence[int]) -> "EditedOutputs":
        """All-gather the edits of every rank's rows."""
        (token_counts,) = group.numbers(len(self.table.tokens))
        earlier_tokens = sum(token_counts[: group.rank])
        places = torch.where(self.places == _NOT_EDITED, _NOT_EDITED, self.places + earlier_tokens)
        return EditedOutputs(table=self.table.gathered(group), places=group.gather(places, row_counts))

    def edits(self, rows: slice, token_ids: range, vocabulary: int) -> Edits | None:
        """Return the edits of a chunk of the rows in one shard of the vocabulary, or None if no such row has any."""
        places = self.places[rows]
        edited_rows = (places != _NOT_EDITED).nonzero()[:, 0]
        if not len(edited_rows):
            return None
        chunk = _Chunk(self.table, rows=edited_rows, places=places[edited_rows], token_ids=token_ids)
        return Edits(
            penalties=chunk.penalties(),
            forbidden=chunk.forbidden(),
            grammar=chunk.grammar(vocabulary),
            bias=chunk.bias(),
        )


class _Entries(NamedTuple):
    """Those entries of one of the table's lists of tokens that concern a chunk."""

    places: Tensor  # [entries]: where each is in the list
    outputs: Tensor  # [entries]: the output that it belongs to, counted from the chunk's first
    columns: Tensor  # [entries]: which of the distinct tokens it has
    logits_index: Index  # picks the logits [the chunk's edited rows, those distinct tokens]
    width: int  # the number of distinct tokens


class _Chunk:
    """Works out the edits of some `rows` of a chunk, whose own tokens are at these `places` of the table."""

    def __init__(self, table: OutputTable, *, rows: Tensor, places: Tensor, token_ids: range) -> None:
        self._table = table
        self._rows = rows
        self._places = places
        self._token_ids = token_ids

        ends = table.lengths.cumsum(0)
        self._outputs = torch.searchsorted(ends, places, right=True)  # each row's
        self._starts = (ends - table.lengths)[self._outputs]  # the place of that output's first token
        self._first_output = int(self._outputs.min())
        self._output_count = int(self._outputs.max()) + 1 - self._first_output

    def _entries(self, tokens: Tensor, sizes: Tensor, is_wanted: Tensor | None = None) -> _Entries | None:
        """Find the entries that the chunk's outputs have in this shard. `sizes` and `is_wanted` are [outputs]."""
        owners = torch.repeat_interleave(sizes, output_size=len(tokens))
        outputs = owners - self._first_output
        is_here = (outputs >= 0) & (outputs < self._output_count)
        is_here &= (tokens >= self._token_ids.start) & (tokens < self._token_ids.stop)
        if is_wanted is not None:
            is_here &= is_wanted[owners]
        places = is_here.nonzero()[:, 0]
        if not len(places):
            return None
        distinct_tokens, columns = tokens[places].unique(return_inverse=True)
        index = (self._rows[:, None], distinct_tokens - self._token_ids.start)
        return _Entries(places, outputs[places], columns, index, width=len(distinct_tokens))

    def _by_row(self, entries: _Entries, values: Tensor) -> Tensor:
        """Spread a value for each entry over [rows, distinct tokens], with 0 where a row's output has no entry."""
        by_output = values.new_zeros(self._output_count, entries.width)
        by_output[entries.outputs, entries.columns] = values
        return by_output[self._outputs - self._first_output]

    def penalties(self) -> Penalties | None:
        """Count, for each row, the tokens of its output that come before its own."""
        table = self._table
        has_penalty = (table.penalties != table.penalties.new_tensor(_NO_PENALTIES)).any(dim=1)
        entries = self._entries(table.tokens, table.lengths, is_wanted=has_penalty)
        if entries is None:
            return None
        # Sorted by token and then by place, a token's occurrences between two places are found by two searches.
        stride = len(table.tokens)
        occurrences = (entries.columns * stride + entries.places).sort().values
        column_keys = torch.arange(entries.width, device=occurrences.device) * stride
        before_row = torch.searchsorted(occurrences, column_keys + self._places[:, None], out_int32=True)
        before_output = torch.searchsorted(occurrences, column_keys + self._starts[:, None], out_int32=True)

        frequency, presence, repetition = table.penalties[self._outputs].split(1, dim=1)
        return Penalties(
            index=entries.logits_index,
            counts=before_row - before_output,
            frequency=frequency,
            presence=presence,
            repetition=repetition,
        )

    def forbidden(self) -> Forbidden | None:
        """Forbid the suppressed tokens in each row whose output is still shorter than its `min_new_tokens`."""
        table = self._table
        entries = self._entries(table.suppressed_tokens, table.suppressed_sizes)
        if entries is None:
            return None
        is_suppressed = self._by_row(entries, torch.ones_like(entries.places, dtype=torch.bool))
        is_too_short = self._places - self._starts < table.min_new_tokens[self._outputs]
        return Forbidden(index=entries.logits_index, mask=is_suppressed & is_too_short[:, None])

    def grammar(self, vocabulary: int) -> Forbidden | None:
        """Forbid the tokens outside each row's recorded mask. Only the chunk's distinct masks are expanded."""
        table = self._table
        if not len(table.mask_sizes):
            return None
        indices = table.mask_indices[self._places]
        has_mask = indices != NO_MASK
        earlier_masks = table.mask_counts.cumsum(0) - table.mask_counts
        distinct, mask_of_row = (earlier_masks[self._outputs] + indices)[has_mask].unique(return_inverse=True)
        if not len(distinct):
            return None
        ends = table.mask_sizes.cumsum(0)[distinct]
        starts = ends - table.mask_sizes[distinct]
        first_byte = int(starts[0])
        compressed = table.mask_bytes[first_byte : int(ends[-1])].cpu().numpy().tobytes()
        extents = zip((starts - first_byte).tolist(), (ends - first_byte).tolist(), strict=True)
        expanded = np.stack([expand_bitmask(compressed[start:end], vocabulary) for start, end in extents])
        bitmasks = to_device(torch.from_numpy(expanded), indices.device)[mask_of_row]
        return Forbidden.outside(bitmasks, rows=self._rows[has_mask], token_ids=self._token_ids)

    def bias(self) -> Bias | None:
        """Give each row its output's bias."""
        table = self._table
        entries = self._entries(table.bias_tokens, table.bias_sizes)
        if entries is None:
            return None
        return Bias(index=entries.logits_index, values=self._by_row(entries, table.bias_values[entries.places]))
