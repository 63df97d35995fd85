"""Llama, Qwen2 and Qwen3."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from samebits import rope
from samebits.batch import Batch
from samebits.errors import UnsupportedError
from samebits.layers import AddNorm, Attention, AttentionShape, GatedMlp
from samebits.models.base import LanguageModel

_MAX_HEAD_SIZE = 256
_SPARE_POSITIONS = 8  # a scheduler that overlaps steps runs a little past a request's end


def _attention_shape(config: Any) -> AttentionShape:
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"hidden_act '{config.hidden_act}' is not supported; only silu is")
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise UnsupportedError("use_sliding_window (layer_types other than full_attention) is not supported")
    for option in ("rope_interleaved", "dual_chunk_attention_config"):
        if getattr(config, option, None):
            raise UnsupportedError(f"{option} is not supported")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if size % 2 or size > _MAX_HEAD_SIZE:
        raise UnsupportedError(f"head_dim {size} is not supported; it must be even and at most {_MAX_HEAD_SIZE}")
    if heads % kv_heads:
        raise UnsupportedError(f"num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}")
    if config.model_type == "qwen2":
        return AttentionShape(heads, kv_heads, size, qkv_bias=True, out_bias=False, qk_norm=False)
    bias = bool(config.attention_bias)
    return AttentionShape(heads, kv_heads, size, bias, bias, qk_norm=config.model_type == "qwen3")


class Block(nn.Module):
    def __init__(self, config: Any, index: int, shape: AttentionShape, angles: Tensor) -> None:
        super().__init__()
        name, hidden, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        mlp_bias = config.model_type == "llama" and config.mlp_bias
        self.input_layernorm = AddNorm(f"{name}.input_layernorm", hidden, eps)
        self.self_attn = Attention(f"{name}.self_attn", index, hidden, shape, eps, angles)
        self.post_attention_layernorm = AddNorm(f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = GatedMlp(f"{name}.mlp", hidden, config.intermediate_size, mlp_bias)

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        residual, x = self.input_layernorm(residual, branch, batch)
        residual, x = self.post_attention_layernorm(residual, self.self_attn(x, batch), batch)
        return residual, self.mlp(x, batch)


class Dense(LanguageModel):
    architectures: ClassVar[Mapping[str, str]] = {
        "llama": "LlamaForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
    }

    def _make_layers(self, config: Any, device: torch.device) -> list[Block]:
        shape = _attention_shape(config)
        options = rope.checked_options(config.rope_parameters, config.max_position_embeddings)
        self.identity = {"attention": asdict(shape), "rope": options, "eps": float(config.rms_norm_eps)}
        self.context_length = config.max_position_embeddings
        if options["rope_type"] == "yarn":
            stretched = int(options["factor"] * options["original_max_position_embeddings"])
            self.context_length = max(self.context_length, stretched)
        angles = rope.table(options, shape.size, self.context_length + _SPARE_POSITIONS).to(device)
        return [Block(config, i, shape, angles) for i in range(config.num_hidden_layers)]
