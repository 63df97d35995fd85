"""The master weights of a LoRA session, and its value head."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.adapters.lora import Block, blocks, zero_terms
from samebits.distributed.group import cut
from samebits.kernels.records import LoraTerm
from samebits.ops.formulas import pairwise
from samebits.ops.matmul import TrainableLoraTerm
from samebits.program import Program
from trainer_service.parameters.config import LM_HEAD, VALUE_HEAD, SessionConfig
from trainer_service.parameters.masters import (
    GradientSource,
    Masters,
    Shape,
    local_experts,
    local_rows,
    lora_keys,
    master_shapes,
    unwatched,
)


def _initial_weight(key: str, shape: Shape, seed: int, first_row: int) -> Tensor:
    """Return zeros for lora_b, and for lora_a values that are uniform within 1 / sqrt(inputs), as in PEFT.

    They depend on the seed and the key alone, on any machine and under any layout.
    """
    if key.endswith("lora_B"):
        return torch.zeros(shape)
    key_hash = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    stream = np.random.PCG64([seed, key_hash])
    stream.advance(first_row * math.prod(shape[1:]))  # past the experts that other ranks hold
    top_24_bits = stream.random_raw(math.prod(shape)) >> 40
    uniform = top_24_bits.astype(np.float32) * 2**-23 - 1  # exact, in [-1, 1)
    return torch.from_numpy(uniform.reshape(shape)) / math.sqrt(shape[-1])


def _vocabulary_shard(term: TrainableLoraTerm, rows: slice) -> TrainableLoraTerm:
    """Narrow the LM head's LoRA term to the tokens of this rank's shard."""
    leaves = []
    if term.leaves:  # A frozen head has none.
        leaf_a, leaf_b = term.leaves
        leaves = [leaf_a[:], leaf_b[rows]]
    return TrainableLoraTerm(term.lora_a, term.lora_b[rows], term.scale, leaves=leaves)


class _PrescaledBlock(NamedTuple):
    """A target module whose scale is multiplied into lora_a, since its matmul's modules differ in scale."""

    block: Block
    published_lora_a: Tensor
    kernel_lora_a: Tensor


class SessionLora(Masters):
    """LoRA weights. The kernels read them in bf16, with those of a fused matmul's target modules side by side."""

    def __init__(
        self, config: SessionConfig, program: Program, start: Mapping[str, Tensor], tick: Callable[[], None] = unwatched
    ) -> None:
        """Take the masters that `start` has, and initialise the others from the seed. `tick` is called for each."""
        local_modules = program.model.lora_targets
        held_modules = set(local_modules)
        if LM_HEAD in local_modules:  # Both heads are on the last pipeline stage.
            held_modules.add(VALUE_HEAD)
        self._experts = local_experts(program)
        rows = {
            key: local_rows(key, shape, self._experts)
            for key, shape in master_shapes(config, program).items()
            if key.rpartition(".")[0] in held_modules
        }
        super().__init__(config, program, rows)
        self._fill_masters(start, tick)

        self.copies = {}
        self.rounded = self.copies
        self._prescaled: list[_PrescaledBlock] = []
        laid_out = self._lay_out(program)
        terms = zero_terms(laid_out, program.kernels.device)
        trainable = self.views(self.flat)
        for block in laid_out:
            key_a, _ = lora_keys(block.target.name)
            self._place(block, terms[block.target.matmul], trained=key_a in trainable)

        # The value head runs in float32, so its masters are their own leaves.
        for key in self.keys.get(VALUE_HEAD, ()):
            self.leaves[key] = self.masters[key].requires_grad_()
            self._gradient_sources[key] = GradientSource(leaf=key, block=())

        lora = {matmul: self._with_leaves(matmul, term) for matmul, term in terms.items()}
        if LM_HEAD in lora:
            lora[LM_HEAD] = _vocabulary_shard(lora[LM_HEAD], rows=cut(local_modules[LM_HEAD].rows[0]))
        self.lora = lora
        self.change()

    def _fill_masters(self, start: Mapping[str, Tensor], tick: Callable[[], None]) -> None:
        for key, master in self.masters.items():
            tick()
            if key in start:
                master.copy_(start[key][cut(self.rows[key])])
            else:
                seed = self.config.seed
                master.copy_(_initial_weight(key, master.shape, seed=seed, first_row=self.rows[key].start))

    def _lay_out(self, program: Program) -> list[Block]:
        """Give each adapted target module of this rank its block of its matmul's LoRA weights."""
        modules = {
            name: replace(program.lora_targets[name], held=self._experts)
            for name in self.config.lora_targets(program.lora_targets)
            if name in program.model.lora_targets
        }
        ranks = {name: self.config.rank_of(name) for name in modules}
        scales = {name: self.config.scale_of(name) for name in modules}
        return blocks(modules, ranks, scales)

    def _place(self, block: Block, term: LoraTerm, *, trained: bool) -> None:
        """Tie a target module's masters to its block of the LoRA weights that the kernels read."""
        key_a, key_b = lora_keys(block.target.name)
        self.copies[key_a] = term.lora_a[block.a_index]
        self.copies[key_b] = term.lora_b[block.b_index]
        scale_a = None
        if block.own_scale != 1:  # The published lora_a is then not the one that the kernels read.
            scale_a = block.own_scale
            kernel_lora_a = self.copies[key_a]
            self.copies[key_a] = kernel_lora_a.clone()
            self._prescaled.append(_PrescaledBlock(block, self.copies[key_a], kernel_lora_a))
        if trained:
            leaf_a, leaf_b = lora_keys(block.target.matmul)
            self._track_gradient(key_a, GradientSource(leaf_a, block.a_index, scale_a), term.lora_a.shape)
            self._track_gradient(key_b, GradientSource(leaf_b, block.b_index), term.lora_b.shape)

    def _with_leaves(self, matmul: str, term: LoraTerm) -> TrainableLoraTerm:
        leaves = [self.leaves[name] for name in lora_keys(matmul) if name in self.leaves]
        return TrainableLoraTerm(term.lora_a, term.lora_b, term.scale, leaves=leaves)

    def _round(self) -> None:
        for key, copy in self.copies.items():
            copy.copy_(self.masters[key].detach())  # rounds to bf16
        for block, published_lora_a, kernel_lora_a in self._prescaled:
            kernel_lora_a.copy_(block.scaled(published_lora_a))

    def values(self, hidden: Tensor) -> Tensor:
        """The value head is a LoRA term on a weight of zeros."""
        key_a, key_b = lora_keys(VALUE_HEAD)
        lora_a = self.masters[key_a]  # [rank, hidden]
        lora_b = self.masters[key_b]  # [1, rank]
        weight = pairwise(lora_a.T * lora_b)[:, 0] * self.config.scale
        values = pairwise(hidden.float() * weight)[:, 0]
        return values + 0.0  # turns -0.0 into 0.0
