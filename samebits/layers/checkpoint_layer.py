"""Layers with weights, and where in a checkpoint each of their rows comes from.

A layer *declares* its weights on the meta device, each as a list of runs of rows of the checkpoint's tensors. That is
how q_proj, k_proj and v_proj become one matrix. Parallelism may then narrow those runs, and only after that is anything
read, so a rank never loads what it will not hold.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samebits.distributed.group import cut
from samebits.kernels.quantised import Encoding, Matrix, Quantised, dequantise, mapped, parts

Reader = Callable[[str, tuple[slice, ...]], Matrix]  # reads part of a named tensor, as it is stored

_PIECE_VALUES = 1 << 26


class Source(NamedTuple):
    """A run of rows of one of the checkpoint's tensors."""

    tensor: str
    rows: range


def pieces(shape: Sequence[int], rows: range, *, most_values: int | None = None) -> Iterator[range]:
    """Split these rows of a tensor into runs that are read one at a time, since a layer's experts weigh gigabytes.

    A run has at most `most_values`, or else is one row.
    """
    height = max(1, (most_values or _PIECE_VALUES) // math.prod(shape[1:]))
    for start in range(0, len(rows), height):
        yield rows[start : start + height]


def rows_in_stack(block_sizes: Sequence[int], kept: Sequence[range]) -> list[range]:
    """Given some rows of each block, return where they lie once the whole blocks are stacked."""
    runs = []
    block_start = 0
    for size, rows in zip(block_sizes, kept, strict=True):
        runs.append(range(block_start + rows.start, block_start + rows.stop))
        block_start += size
    return runs


def _meta_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Return a frozen parameter that has no memory yet.

    It is always of floats, since torch 2.11's FSDP2 shards nothing else. Float32 holds the small integers of a table.
    """
    held_as = dtype if dtype.is_floating_point else torch.float32
    return nn.Parameter(torch.empty(*shape, dtype=held_as, device="meta"), requires_grad=False)


def _local_shard(target: Matrix) -> tuple[Matrix, int]:
    """Return the rows that this rank holds of a weight that FSDP2 may have sharded, and the number of the first."""
    mesh = getattr(parts(target)[0], "device_mesh", None)
    if mesh is None:
        return target, 0
    rows_per_rank = math.ceil(len(target) / mesh.size())
    return mapped(lambda dtensor: dtensor.to_local(), target), mesh.get_local_rank() * rows_per_rank


class CheckpointLayer(nn.Module):
    """A layer whose every weight is stacked from its `sources`."""

    weight: nn.Parameter

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.dtype = dtype  # what the checkpoint's values are rounded to
        self.shapes: dict[str, list[int]] = {}  # the whole shape of each tensor that it reads
        self.sources: dict[str, list[Source]] = {}  # by attribute, such as "weight" or "bias"
        self.within: Sequence[range] = ()  # the runs that it holds of the tensors' second dimension, if not all
        self.encoding: Encoding | None = None  # of `weight`, if it is held in FP8 or FP4

    def _declare(self, attribute: str, tensors: Mapping[str, Sequence[int]], *row_shape: int) -> nn.Parameter:
        """Return a parameter that stacks these tensors. Each comes with the sizes of its blocks of rows."""
        sources = []
        for tensor, block_sizes in tensors.items():
            self.shapes[tensor] = [sum(block_sizes), *row_shape]
            whole_blocks = [range(size) for size in block_sizes]
            sources += [Source(tensor, rows) for rows in rows_in_stack(block_sizes, whole_blocks)]
        self.sources[attribute] = sources
        return _meta_parameter(sum(len(source.rows) for source in sources), *row_shape, dtype=self.dtype)

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that `weight` is stacked from."""
        return list(dict.fromkeys(source.tensor for source in self.sources["weight"]))

    @property
    def matrix(self) -> Matrix:
        """The weight as the kernels take it: plain, or as codes with their scales."""
        if self.encoding:
            return Quantised(self.weight.view(torch.uint8), self.scales, self.encoding)
        return self.weight

    def quantise(self, encoding: Encoding) -> None:
        """Hold `weight` as bytes of codes, with a scale for each block of columns. Call it before loading."""
        *rows, columns = self.weight.shape
        self.encoding = encoding
        self.weight = _meta_parameter(*rows, columns * encoding.bits // 8, dtype=torch.float8_e4m3fn)
        self.scales = _meta_parameter(*rows, math.ceil(columns / encoding.width), dtype=encoding.scales)

    def narrow(self, kept: Sequence[range]) -> None:
        """Hold only these rows of each block. Call it before loading."""
        kept_count = sum(map(len, kept))
        for attribute, sources in self.sources.items():
            self.sources[attribute] = [
                Source(source.tensor, source.rows[cut(rows)]) for source, rows in zip(sources, kept, strict=True)
            ]
            self._shrink(attribute, slice(kept_count))

    def _shrink(self, attribute: str, *kept: slice) -> None:
        """Cut a parameter down, and with a quantised weight its scales too."""
        names = ["weight", "scales"] if attribute == "weight" and self.encoding else [attribute]
        for name in names:
            setattr(self, name, nn.Parameter(getattr(self, name)[kept].clone(), requires_grad=False))

    def load(self, read: Reader) -> None:
        """Fill all of this layer's own weights."""
        for attribute in self.sources:
            target = self.matrix if attribute == "weight" else getattr(self, attribute)
            self.fill(attribute, target, read)

    def fill(self, attribute: str, target: Matrix, read: Reader) -> None:
        """Fill `target` from an attribute's sources. Only the rows that this rank holds are read."""
        local, shard_start = _local_shard(target)
        piece_start = -shard_start  # in the local rows, so pieces before the shard have negative ones
        for tensor, source_rows in self.sources[attribute]:
            for piece in pieces(self.shapes[tensor], source_rows):
                start = max(piece_start, 0)
                stop = min(piece_start + len(piece), len(local))
                if start < stop:
                    values = self._read_rows(read, tensor, rows=piece[start - piece_start : stop - piece_start])
                    if not isinstance(local, Quantised):
                        values = dequantise(values)
                    mapped(Tensor.copy_, mapped(Tensor.detach, local)[start:stop], values)
                piece_start += len(piece)

    def _read_rows(self, read: Reader, tensor: str, rows: range) -> Matrix:
        if not self.within:
            return read(tensor, (cut(rows),))
        runs = [read(tensor, (cut(rows), cut(run))) for run in self.within]
        return mapped(lambda *tensors: torch.cat(tensors, dim=1), *runs)


class StoredTensor(CheckpointLayer):
    """One tensor [rows, *row_shape] as it is stored, such as an embedding or a norm's gain.

    If it `may_be_float32`, its kernels widen it anyway, so a checkpoint's float32 values need not be rounded.
    """

    def __init__(
        self, tensor: str, rows: int, *row_shape: int, dtype: torch.dtype = torch.bfloat16, may_be_float32: bool = False
    ) -> None:
        super().__init__(dtype)
        self.may_be_float32 = may_be_float32
        self.weight = self._declare("weight", {tensor: [rows]}, *row_shape)

    @contextmanager
    def replaced(self, values: Tensor) -> Iterator[None]:
        """Have `weight` give these values for a while. The parameter stays as it is, and FSDP2 keeps managing it."""
        vars(self)["weight"] = values  # Python looks here before it asks nn.Module for a parameter.
        try:
            yield
        finally:
            del vars(self)["weight"]

    def hold_in_float32(self) -> None:
        """Keep the checkpoint's values unrounded. Call it before loading."""
        self.dtype = torch.float32
        self.weight = _meta_parameter(*self.weight.shape, dtype=self.dtype)
