"""A LoRA adapter: the digest that names it, its PEFT files, and the LoRA terms that kernels read."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from samebits.adapters import lora
from samebits.adapters.file import FileLayout, FileStamp, lay_out
from samebits.adapters.full_weights import FullWeights
from samebits.adapters.lora import LoraWeights, lora_scale
from samebits.adapters.peft_format.writing import BaseClass, in_peft_order, peft_specs, peft_targets
from samebits.distributed.group import cut
from samebits.kernels.records import LoraTerm
from samebits.layers.linear import TargetModule, is_router
from samebits.loading.checkpoint import json_digest
from samebits.loading.digests import host_digests
from samebits.loading.safetensors_parts import raw_bytes
from samebits.models.base import LanguageModel


def adapter_digest(scales: Mapping[str, float], tensor_digests: Mapping[str, list[str]]) -> str:
    """Return an adapter's digest, from each target module's scale and the digests of its lora_a and lora_b."""
    distinct_scales = set(scales.values())
    stated_scales = distinct_scales.pop() if len(distinct_scales) == 1 else scales
    return json_digest([stated_scales, tensor_digests])


@dataclass(frozen=True)
class Adapter:
    """A whole adapter on the host. If it was read from a file, its tensors are memory-mapped.

    A target module may have a rank of its own, which its tensors show, and an alpha of its own in `module_alphas`.
    """

    rank: int
    alpha: float
    lora_weights: Mapping[str, tuple[Tensor, Tensor]]  # each target module's bf16 lora_a and lora_b
    rank_stabilised: bool = False  # PEFT's use_rslora
    module_alphas: Mapping[str, float] = field(default_factory=dict)
    base_class: BaseClass = field(default_factory=BaseClass)  # decides only how its files name things
    file: FileStamp | None = None  # from which another process can read it too

    @cached_property
    def weights(self) -> dict[str, LoraWeights]:
        """Each target module's LoRA weights, with its alpha."""
        return {
            module: LoraWeights(lora_a, lora_b, alpha=self.module_alphas.get(module, self.alpha))
            for module, (lora_a, lora_b) in self.lora_weights.items()
        }

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its tensors, by the keys "MODULE.lora_A" and "MODULE.lora_B"."""
        return {
            f"{module}.{kind}": tensor
            for module, pair in self.lora_weights.items()
            for kind, tensor in zip(lora.KINDS, pair, strict=True)
        }

    @property
    def ranks(self) -> dict[str, int]:
        return {module: weights.rank for module, weights in self.weights.items()}

    @property
    def scales(self) -> dict[str, float]:
        return {
            module: lora_scale(weights.rank, weights.alpha, rank_stabilised=self.rank_stabilised)
            for module, weights in self.weights.items()
        }

    @cached_property
    def digest(self) -> str:
        """Names the arithmetic, not the file: tensor order, stored precision and other settings do not change it."""
        a_digests = host_digests({module: weights.lora_a for module, weights in self.weights.items()})
        b_digests = host_digests({module: weights.lora_b for module, weights in self.weights.items()})
        tensor_digests = {module: [a_digests[module], b_digests[module]] for module in self.weights}
        return adapter_digest(self.scales, tensor_digests)

    @property
    def format_version(self) -> int:
        """The oldest version of the file format that can hold this adapter."""
        uniform = all(weights.rank == self.rank and weights.alpha == self.alpha for weights in self.weights.values())
        adapts_a_router = any(is_router(module) for module in self.weights)
        return 1 if uniform and not adapts_a_router else 2

    def config(self, base_model: str) -> str:
        """Return the text of adapter_config.json."""
        options = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.rank_stabilised,
            "lora_dropout": 0.0,
            **peft_targets(self.weights, self.base_class, rank=self.rank, alpha=self.alpha),
        }
        return json.dumps(options, indent=2)

    def to_bytes(self, base_model: str) -> bytes:
        """Return the content of adapter_model.safetensors, with the config in its metadata."""
        return b"".join(self.file_parts(base_model))

    def file_layout(self, base_model: str) -> FileLayout:
        """Lay that content out. This reads only the tensors' shapes."""
        specs = peft_specs(self.weights, self.base_class)
        return lay_out(specs, config=self.config(base_model), version=self.format_version)

    def file_parts(self, base_model: str) -> Iterator[memoryview]:
        """Yield that content tensor by tensor."""
        layout = self.file_layout(base_model)
        tensors = self.tensors
        yield memoryview(layout.header)
        for key in layout.tensors:
            yield raw_bytes(in_peft_order(key, tensors[key]))

    def matmuls(self, model: LanguageModel, device: torch.device) -> dict[str, LoraTerm]:
        """Return the LoRA term of each adapted matmul, for the layers, experts and outputs that this rank holds."""
        adapted = {name: target for name, target in model.lora_targets.items() if name in self.weights}
        blocks = lora.blocks(adapted, self.ranks, self.scales)
        terms = lora.zero_terms(blocks, device)
        for block in blocks:
            target = block.target
            held = _held_part(self.weights[target.name], target)
            term = terms[target.matmul]
            term.lora_a[block.a_index] = block.scaled(held.lora_a)
            term.lora_b[block.b_index] = held.lora_b.to(device)  # It may be permuted, which a GPU undoes quickly.
        for layer in model.matmuls:
            if layer.name in terms:
                terms |= layer.routed(terms[layer.name])
        return terms


Version = Adapter | FullWeights  # what an adapter's digest can name


def _held_part(weights: LoraWeights, target: TargetModule) -> LoraWeights:
    """Cut a module's LoRA weights down to the experts and outputs that this rank holds."""
    lora_a = weights.lora_a
    lora_b = weights.lora_b
    if target.experts:
        lora_a = lora_a[cut(target.held)]
        lora_b = lora_b[cut(target.held)]
    if sum(map(len, target.rows)) != target.outputs:
        lora_b = torch.cat([lora_b[..., cut(run), :] for run in target.rows], dim=-2)
    return LoraWeights(lora_a, lora_b, weights.alpha)
