"""The layers that model families are composed of. Each is told its Hugging Face name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.batch import Batch
from samebits.kernels.interface import Heads


@dataclass(frozen=True)
class Site:
    """A linear layer as transformers and PEFT know it: some rows of one of our products."""

    name: str
    product: str
    inputs: int
    outputs: int
    offset: int
    product_outputs: int


class Stored(nn.Module):
    """A layer with weights. `sources` names the checkpoint tensors that each is stacked from, with their rows."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, Mapping[str, int]] = {}

    def _declare(self, attribute: str, sources: Mapping[str, int], *width: int) -> nn.Parameter:
        self.sources[attribute] = sources
        return nn.Parameter(torch.empty(sum(sources.values()), *width, dtype=torch.bfloat16, device="meta"), False)


class Table(Stored):
    """One tensor under its own name: an embedding, or a norm's gain."""

    def __init__(self, name: str, rows: int, *width: int) -> None:
        super().__init__()
        self.weight = self._declare("weight", {f"{name}.weight": rows}, *width)


class Linear(Stored):
    """One product for all the sites that read the same input. `stored_as` names a tied weight."""

    def __init__(self, inputs: int, sites: Mapping[str, int], bias: bool = False, stored_as: str | None = None) -> None:
        super().__init__()
        self.name, *others = sites
        self._label = "+".join([self.name, *(site.rpartition(".")[2] for site in others)])
        self.weight = self._declare("weight", {f"{stored_as or site}.weight": n for site, n in sites.items()}, inputs)
        self.bias = self._declare("bias", {f"{site}.bias": n for site, n in sites.items()}) if bias else None
        self.sites: list[Site] = []
        for site, outputs in sites.items():
            offset = sum(earlier.outputs for earlier in self.sites)
            self.sites.append(Site(site, self.name, inputs, outputs, offset, sum(sites.values())))

    def trained(self, batch: Batch) -> ops.Weights | None:
        """If this pass takes a gradient for its factors."""
        factors = batch.lora.get(self.name) if isinstance(batch.lora, Mapping) and torch.is_grad_enabled() else None
        return (self.weight, self.bias, factors) if isinstance(factors, ops.TrainableFactors) and factors.leaves else None

    def forward(self, x: Tensor, batch: Batch, gated: bool = False) -> Tensor:
        return batch.shown(self._label, ops.linear(batch, self.name, x, self.weight, self.bias, gated))


class AddNorm(Table):
    """Adds a branch to the residual stream, and returns the sum and its RMSNorm."""

    def __init__(self, name: str, size: int, eps: float) -> None:
        super().__init__(name, size)
        self.name, self.eps = name, eps

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        total, normed = ops.add_norm(batch.kernels, residual, branch, self.weight, self.eps)
        return total, batch.shown(self.name, normed)


class GatedMlp(nn.Module):
    def __init__(self, name: str, hidden: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_up = Linear(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias)
        self.down = Linear(inner, {f"{name}.down_proj": hidden}, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        first, second = self.gate_up.trained(batch), self.down.trained(batch)
        if first and second:
            return ops.adapted_mlp(batch.kernels, x, first, second)
        return self.down(self.gate_up(x, batch), batch, gated=True)


@dataclass(frozen=True)
class AttentionShape:
    query_heads: int
    kv_heads: int
    size: int
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool


class Attention(nn.Module):
    """Grouped-query attention with RoPE. `index` is its place in a sampler's cache."""

    def __init__(self, name: str, index: int, hidden: int, shape: AttentionShape, eps: float, rope: Tensor) -> None:
        super().__init__()
        self.name, self.index, self.shape, self.eps, self.rope = name, index, shape, eps, rope
        wide, narrow = shape.query_heads * shape.size, shape.kv_heads * shape.size
        sites = {f"{name}.q_proj": wide, f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
        self.qkv = Linear(hidden, sites, shape.qkv_bias)
        self.out = Linear(wide, {f"{name}.o_proj": hidden}, shape.out_bias)
        self.norms = nn.ModuleList(Table(f"{name}.{kind}_norm", shape.size) for kind in "qk" if shape.qk_norm)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        s = self.shape
        query_norm, key_norm = [norm.get_parameter("weight") for norm in self.norms] or (None, None)
        heads = Heads(s.query_heads, s.kv_heads, s.size, self.rope, query_norm, key_norm, self.eps)
        return self.out(ops.attention(batch, self.name, self.index, self.qkv(x, batch), heads), batch)


class LanguageModel(nn.Module):
    """What a family provides. `forward(batch)` returns the final normed hidden state of each row.

    Its weights start on the meta device, so that parallelism can be applied before they are loaded.
    """

    architectures: ClassVar[Mapping[str, str]]  # model type -> transformers' class
    identity: Mapping[str, object]  # the settings that move bits
    context_length: int
    layers: nn.ModuleList
    lm_head: Linear

    @property
    def sites(self) -> dict[str, Site]:
        return {site.name: site for module in self.modules() if isinstance(module, Linear) for site in module.sites}

    @property
    def vocabulary(self) -> int:
        return self.lm_head.sites[0].outputs

    @property
    def hidden_size(self) -> int:
        return self.lm_head.sites[0].inputs
