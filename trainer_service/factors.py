"""A session's factors: float32 masters, and the bf16 copies that both the forward pass and publishing read."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits import adapters
from samebits.adapters import KINDS
from samebits.layers import Site
from samebits.ops import TrainableFactors
from samebits.parallel.group import cut
from samebits.program import Program
from trainer_service.config import LM_HEAD, VALUE_HEAD, SessionConfig


def factor_shapes(config: SessionConfig, program: Program) -> dict[str, tuple[int, ...]]:
    """By "SITE.lora_A" and "SITE.lora_B"."""
    sites = program.sites | {VALUE_HEAD: Site(VALUE_HEAD, VALUE_HEAD, program.model.hidden_size, 1, [range(1)], 0, 1)}
    return {
        f"{site}.{kind}": shape
        for site in config.sites(program.sites)
        for kind, shape in zip(KINDS, sites[site].factor_shapes(config.rank), strict=True)
    }


def trainable_keys(config: SessionConfig, program: Program) -> dict[str, list[str]]:
    """By part."""
    parts = config.trainable(program.sites)
    return {part: [f"{site}.{kind}" for site in sites for kind in KINDS] for part, sites in parts.items()}


def _fresh(key: str, shape: tuple[int, ...], seed: int, first_expert: int) -> Tensor:
    """B is 0, and A is uniform as in PEFT. It depends on the seed and the site alone, on any machine."""
    if key.endswith("lora_B"):
        return torch.zeros(shape)
    stream = np.random.PCG64([seed, int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")])
    stream.advance(first_expert * math.prod(shape[1:]) * (len(shape) == 3))
    uniform = (stream.random_raw(math.prod(shape)) >> 40).astype(np.float32) * 2**-23 - 1
    return torch.from_numpy(uniform.reshape(shape)) / math.sqrt(shape[-1])


def _sum_in_pairs(terms: Tensor) -> Tensor:
    """Over the last dimension, in an order that the other rows cannot change."""
    while terms.shape[-1] > 1:
        first, second = torch.nn.functional.pad(terms, (0, terms.shape[-1] % 2)).unflatten(-1, (-1, 2)).unbind(-1)
        terms = first + second
    return terms[..., 0]


class SessionFactors:
    """Those of the sites that this rank runs. The trainable masters lie in one flat buffer, part after part."""

    def __init__(self, config: SessionConfig, program: Program, start: Mapping[str, Tensor]) -> None:
        self.config, device = config, program.kernels.device
        local = program.model.sites
        held = {*local, VALUE_HEAD} if LM_HEAD in local else set(local)
        self._experts = next((site.held for site in local.values() if site.experts), range(0))
        self._shapes = {
            key: (len(self._experts), *x[1:]) if len(x) == 3 else x
            for key, x in factor_shapes(config, program).items()
            if key.rpartition(".")[0] in held
        }
        self.keys = {
            part: [key for key in keys if key in self._shapes] for part, keys in trainable_keys(config, program).items()
        }
        self.spans: dict[str, slice] = {}
        size = 0
        for part, keys in self.keys.items():
            self.spans[part] = slice(size, size := size + sum(math.prod(self._shapes[key]) for key in keys))
        self.flat = torch.empty(size, device=device)
        trainable = self.views(self.flat)
        self.masters: dict[str, Tensor] = {}
        for key, shape in self._shapes.items():
            master = trainable[key] if key in trainable else torch.empty(shape, device=device)
            master.copy_(self.own(start[key]) if key in start else _fresh(key, shape, config.seed, self._experts.start))
            self.masters[key] = master.detach()

        self._sites = {
            name: replace(program.sites[name], held=self._experts)
            for name in config.sites(program.sites)
            if name in local
        }
        products = adapters.blank_products(self._sites, config.rank, config.scale, device)
        # Autograd sees a product's factors whole. Each trainable master's gradient is a block of one leaf's.
        self.leaves: dict[str, Tensor] = {}
        self._sources: dict[str, tuple[str, tuple[Any, ...]]] = {}
        self.copies: dict[str, Tensor] = {}
        for site, *blocks in adapters.blocks(self._sites, config.rank):
            wholes = products[site.product].a, products[site.product].b
            for kind, whole, block in zip(KINDS, wholes, blocks, strict=True):
                key, leaf = f"{site.name}.{kind}", f"{site.product}.{kind}"
                self.copies[key] = whole[block]
                if key in trainable:
                    self._sources[key] = leaf, block
                    self.leaves[leaf] = self.flat.new_zeros(()).expand(whole.shape).detach().requires_grad_()
        for key in self.keys.get(VALUE_HEAD, ()):
            self._sources[key], self.leaves[key] = (key, ()), self.masters[key].requires_grad_()
        self.lora = {
            name: TrainableFactors(
                f.a, f.b, f.scale, [self.leaves[key] for kind in KINDS if (key := f"{name}.{kind}") in self.leaves]
            )
            for name, f in products.items()
        }
        if whole_head := self.lora.get(LM_HEAD):  # a shard of the head reads only its own tokens' rows
            rows = cut(local[LM_HEAD].rows[0])
            leaves = [leaf[part] for leaf, part in zip(whole_head.leaves, (slice(None), rows), strict=False)]
            self.lora[LM_HEAD] = TrainableFactors(whole_head.a, whole_head.b[rows], whole_head.scale, leaves)
        self.refresh()

    def own(self, whole: Tensor) -> Tensor:
        """This rank's part of a factor or a moment. Those of experts have three dimensions."""
        return whole[cut(self._experts)] if whole.dim() == 3 else whole

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A buffer like `flat`, as one tensor for each trainable factor."""
        keys = [key for part in self.keys.values() for key in part]
        pieces = flat.split([math.prod(self._shapes[key]) for key in keys])
        return {key: piece.view(self._shapes[key]) for key, piece in zip(keys, pieces, strict=True)}

    def refresh(self) -> None:
        """Round the masters into the bf16 copies: the one place where that happens."""
        for key, copy in self.copies.items():
            copy.copy_(self.masters[key].detach())

    def reached(self, parts: Sequence[str]) -> list[str]:
        """The leaves of these parts."""
        return list(dict.fromkeys(self._sources[key][0] for part in parts for key in self.keys.get(part, ())))

    def gather(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """From the gradients of some leaves to a buffer like `flat`, which is 0 for the others."""
        flat = torch.zeros_like(self.flat)
        for key, view in self.views(flat).items():
            leaf, block = self._sources[key]
            if leaf in gradients:
                view.copy_(gradients[leaf][block])
        return flat

    def values(self, hidden: Tensor) -> Tensor:
        """The value head, in float32."""
        a, b = (self.masters[f"{VALUE_HEAD}.{kind}"] for kind in KINDS)
        return _sum_in_pairs(hidden.float() * (_sum_in_pairs(a.T * b) * self.config.scale)) + 0.0
