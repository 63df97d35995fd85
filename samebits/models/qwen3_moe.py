"""Qwen3-MoE."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

from torch import nn

from samebits.experts import Mixture
from samebits.kernels.records import Choice
from samebits.models.dense import Dense


class Qwen3Moe(Dense):
    architectures: ClassVar[Mapping[str, str]] = {"qwen3_moe": "Qwen3MoeForCausalLM"}

    def _mlp(self, config: Any, name: str, index: int) -> nn.Module:
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step or not config.num_experts:
            return super()._mlp(config, name, index)
        choice = Choice(config.num_experts, config.num_experts_per_tok, bool(config.norm_topk_prob))
        self.identity["experts"] = asdict(choice)
        return Mixture(name, index, config.hidden_size, config.moe_intermediate_size, choice)
