"""The ranks' side of exporting a session's rounded weights: their digest, and their file's bytes a buffer at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.adapters import full_weights
from samebits.adapters.adapter import Adapter, adapter_digest
from samebits.adapters.file import FileLayout
from samebits.adapters.peft_format.writing import BaseClass, in_peft_order
from samebits.distributed.group import span
from samebits.kernels.quantised import Matrix, dequantise, mapped
from samebits.layers import checkpoint_layer
from samebits.loading.digests import in_threads, new_digest
from samebits.loading.safetensors_parts import raw_bytes
from samebits.program import Program
from trainer_service.parallel.groups import Groups
from trainer_service.parameters.config import VALUE_HEAD, SessionConfig
from trainer_service.parameters.masters import Masters, is_per_expert, lora_keys, master_shapes

BUFFER_VALUES = 1 << 24
_HASHED_TOGETHER = 16  # large tensors in one buffer, each of which a thread hashes


class Piece(NamedTuple):
    """Consecutive rows, or experts, of one tensor."""

    key: str
    start: int
    stop: int


def _cut(key: str, shape: Sequence[int], *, most_values: int) -> list[Piece]:
    """Cut a tensor into pieces of at most so many values, or else of one row."""
    runs = checkpoint_layer.pieces(shape, range(shape[0]), most_values=most_values)
    return [Piece(key, rows.start, rows.stop) for rows in runs]


def _buffers(pieces: Iterable[Piece], shapes: Mapping[str, Sequence[int]]) -> Iterator[list[Piece]]:
    """Group pieces, in order, into buffers. None has two pieces of one tensor. A larger piece is one by itself."""
    buffer: dict[str, Piece] = {}
    room = BUFFER_VALUES
    for piece in pieces:
        values = (piece.stop - piece.start) * math.prod(shapes[piece.key][1:])
        if buffer and (values > room or piece.key in buffer):
            yield list(buffer.values())
            buffer = {}
            room = BUFFER_VALUES
        buffer[piece.key] = piece
        room -= values
    if buffer:
        yield list(buffer.values())


def hashing_buffers(shapes: Mapping[str, Sequence[int]]) -> Iterator[list[Piece]]:
    """Group the tensors' first pieces into buffers, then their second pieces, and so on.

    One tensor's bytes can only be hashed in order. So a buffer has pieces of many, to keep threads and ranks busy.
    """
    by_tensor = [_cut(key, shape, most_values=BUFFER_VALUES // _HASHED_TOGETHER) for key, shape in shapes.items()]
    in_turn = [piece for pieces in zip_longest(*by_tensor) for piece in pieces if piece]
    return _buffers(in_turn, shapes)


def _gathered(piece: Piece, held: Matrix, *, to: int, program: Program, groups: Groups) -> Matrix | None:
    """Return the piece on the rank `to` of this stage, and None on the others. They all call this."""
    routing = program.model.routing
    experts = groups.experts
    if not routing or experts.alone or not is_per_expert(piece.key):
        return held[piece.start : piece.stop] if groups.stage.rank == to else None

    held_by_rank = [span(routing.experts, experts.size, rank) for rank in range(experts.size)]
    wanted_by_rank = [range(max(ids.start, piece.start), min(ids.stop, piece.stop)) for ids in held_by_rank]
    wanted_here = wanted_by_rank[experts.rank]
    first_wanted = wanted_here.start - held_by_rank[experts.rank].start
    contribution = held[first_wanted : first_wanted + len(wanted_here)]

    # Every group of expert ranks gathers, and only the copy on the rank `to` is kept.
    receiver = to % experts.size
    sent = [len(wanted_here) if rank == receiver else 0 for rank in range(experts.size)]
    received = [len(ids) if experts.rank == receiver else 0 for ids in wanted_by_rank]
    whole = mapped(partial(experts.exchange, sent=sent, received=received), contribution)
    return whole if groups.stage.rank == to else None


def _on_host(tensors: Mapping[str, Tensor], program: Program) -> dict[str, Tensor]:
    copies = {key: tensor.contiguous().to("cpu", non_blocking=True) for key, tensor in tensors.items()}
    if program.kernels.device.type == "cuda":
        torch.cuda.synchronize()
    return copies


@torch.no_grad()
def file_values(masters: Masters, pieces: Sequence[Piece], program: Program, groups: Groups) -> dict[str, Tensor]:
    """Return this stage's pieces, as the file has them, on the stage's first rank. Every rank calls this."""
    values = {}
    for piece in pieces:
        if piece.key in masters.copies:
            tensor = _gathered(piece, masters.copies[piece.key], to=0, program=program, groups=groups)
            if isinstance(tensor, Tensor):
                values[piece.key] = in_peft_order(piece.key, tensor.detach())
    return _on_host(values, program)


@torch.no_grad()
def own_digests(masters: Masters, program: Program, groups: Groups, tick: Callable[[], None]) -> dict[str, Tensor]:
    """Return the digests, as uint8, of this rank's share of its stage's rounded weights. Every rank calls this."""
    shapes = {key: shape for key, shape in master_shapes(masters.config, program).items() if key in masters.rounded}
    owners = {key: index % groups.stage.size for index, key in enumerate(shapes)}
    digests = {key: new_digest(shapes[key]) for key, owner in owners.items() if owner == groups.stage.rank}

    def hash_next(tensors: Mapping[str, Tensor]) -> None:
        contents = {key: raw_bytes(tensor) for key, tensor in _on_host(tensors, program).items()}
        in_threads(lambda key: digests[key].update(contents[key]), contents)

    for buffer in hashing_buffers(shapes):
        values = {}
        for piece in buffer:
            matrix = _gathered(piece, masters.rounded[piece.key], to=owners[piece.key], program=program, groups=groups)
            if matrix is not None:
                values[piece.key] = dequantise(matrix).detach()
        hash_next(values)
        tick()
    return {key: torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8) for key, digest in digests.items()}


def _exported_modules(config: SessionConfig, program: Program) -> list[str]:
    return [module for module in config.lora_targets(program.lora_targets) if module != VALUE_HEAD]


def export_digest(config: SessionConfig, program: Program, digests: Mapping[str, Tensor]) -> str:
    """Put all ranks' `own_digests` together."""
    by_key = {key: digest.numpy().tobytes().hex() for key, digest in digests.items()}
    if config.components:
        return full_weights.full_weights_digest(by_key)
    modules = _exported_modules(config, program)
    scales = {module: config.scale_of(module) for module in modules}
    return adapter_digest(scales, {module: [by_key[key] for key in lora_keys(module)] for module in modules})


def plan(config: SessionConfig, program: Program, digest: str) -> tuple[FileLayout, list[list[Piece]]]:
    """Lay out the file of a session's export, and cut its tensors into buffers."""
    if config.components:
        tensors = full_weights.expected_tensors(config.components, program)
        layout = full_weights.file_layout(tensors, config.components, digest=digest, base_model=program.name)
        file_shapes = {key: spec.shape for key, spec in layout.tensors.items()}
        pieces = [piece for key, shape in file_shapes.items() for piece in _cut(key, shape, most_values=BUFFER_VALUES)]
        return layout, list(_buffers(pieces, file_shapes))

    shapes = master_shapes(config, program)
    lora_weights = {}
    for module in _exported_modules(config, program):
        lora_a, lora_b = (torch.empty(shapes[key], device="meta") for key in lora_keys(module))
        lora_weights[module] = (lora_a, lora_b)
    without_values = Adapter(
        rank=config.rank,
        alpha=config.alpha,
        lora_weights=lora_weights,
        rank_stabilised=config.rank_stabilised,
        module_alphas=config.module_alphas,
        base_class=BaseClass.of(program.checkpoint.folder),
    )
    layout = without_values.file_layout(program.name)
    # PEFT interleaves the experts of a lora_b, so a LoRA weight moves whole.
    whole_weights = [Piece(key, start=0, stop=shapes[key][0]) for key in layout.tensors]
    return layout, list(_buffers(whole_weights, shapes))
