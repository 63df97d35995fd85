"""DeepSeek-V4: compressed attention and a mixture of experts, each inside a hyper-connection.

The state between its layers is the residual streams, [rows, streams, hidden]. Its first layers route by a hash table.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from samebits.batch import Batch
from samebits.errors import InvalidInputError, UnsupportedError
from samebits.head.contract import Contract
from samebits.kernels.interface import FunctionName
from samebits.kernels.records import ExpertChoice
from samebits.layers import rope
from samebits.layers.compressed_attention import CompressedAttention, CompressedShape
from samebits.layers.compressed_cache import WINDOW_SHARE, CacheShape
from samebits.layers.hyper_connections import HyperConnection, StreamReader, StreamShape
from samebits.layers.moe import Affinity, MoE, choice_identity
from samebits.models.base import Boundary, CrossingTensor, LanguageModel, State
from samebits.models.config import Config, require

_SCORING_FUNCTIONS: Mapping[str, Sequence[FunctionName]] = {
    "sqrtsoftplus": ("softplus", "sqrt"),
    "sigmoid": ("sigmoid",),
}

# Substitutions that lead, in this order, from the published checkpoints' names to transformers'.
_RENAMES = {
    r"^(model\.)?head\.": "lm_head.",
    r"^(?!model\.|lm_head\.)": "model.",
    r"\.embed\.": ".embed_tokens.",
    r"\.hc_head_": ".hc_head.hc_",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.",
    r"indexer\.weights_proj": "indexer.scorer.weights_proj",
    r"(?<!^model)\.norm\.": ".kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.ape$": ".position_bias",
    r"\.attn_sink$": ".sinks",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


class _Block(nn.Module):
    def __init__(self, name: str, *, shape: StreamShape, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.attention = HyperConnection(
            f"{name}.attn_hc", norm=f"{name}.input_layernorm", shape=shape, branch=attention
        )
        self.mlp = HyperConnection(f"{name}.ffn_hc", norm=f"{name}.post_attention_layernorm", shape=shape, branch=mlp)

    def forward(self, streams: Tensor, batch: Batch) -> State:
        streams = self.attention(streams, batch)
        streams = self.mlp(streams, batch)
        return (streams,)


class DeepseekV4(LanguageModel):
    architectures: ClassVar[Mapping[str, str]] = {"deepseek_v4": "DeepseekV4ForCausalLM"}
    contract = Contract(logits=torch.bfloat16, tempered=torch.bfloat16)

    def _make_layers(self, config: Config, device: torch.device) -> list[_Block]:
        _check_supported(config)
        shape = _attention_shape(config)
        self._streams = _stream_shape(config)
        self.context_length = config.max_position_embeddings
        self.cache_widths = (shape.head_size, 0)  # a key is its own value; `cache_shapes` has the rest

        # Layers that have only a window use one RoPE, and those with compressed entries another.
        window_rope = rope.checked_options(config.rope_parameters["main"], self.context_length, partial=True)
        compressed_rope = rope.checked_options(config.rope_parameters["compress"], self.context_length, partial=True)
        window_table = self._rope_table(window_rope, shape.head_size, device)
        compressed_table = self._rope_table(compressed_rope, shape.head_size, device)

        choice = ExpertChoice(experts=config.n_routed_experts, count=config.num_experts_per_tok, normalised=True)
        affinity = Affinity(
            functions=_SCORING_FUNCTIONS[config.scoring_func], scale=float(config.routed_scaling_factor)
        )
        hash_routing = replace(affinity, hashed_tokens=config.vocab_size)
        self.identity = {
            "attention": shape.identity,
            "streams": self._streams.identity,
            "rope": [window_rope, compressed_rope],
            "experts": choice_identity(choice) | affinity.identity | {"limit": float(config.swiglu_limit)},
        }

        blocks = []
        layer_types = zip(config.layer_types, config.mlp_layer_types, strict=True)
        for layer, (attention_type, mlp_type) in enumerate(layer_types):
            name = f"model.layers.{layer}"
            rate = 0 if attention_type == "sliding_attention" else config.compress_rates[attention_type]
            attention = CompressedAttention(
                f"{name}.self_attn",
                layer=layer,
                hidden=config.hidden_size,
                shape=shape,
                rope=compressed_table if rate > 0 else window_table,
                rate=rate,
                sparse=attention_type == "compressed_sparse_attention",
            )
            mlp = MoE(
                f"{name}.mlp",
                layer=layer,
                hidden=config.hidden_size,
                inner=config.moe_intermediate_size,
                choice=choice,
                shared_inner=config.moe_intermediate_size,
                affinity=hash_routing if mlp_type == "hash_moe" else affinity,
                limit=config.swiglu_limit,
            )
            blocks.append(_Block(name, shape=self._streams, attention=attention, mlp=mlp))
        return blocks

    def _make_norm(self, config: Config) -> nn.Module:
        return StreamReader("model.hc_head.hc_", norm="model.norm", shape=self._streams)

    @property
    def cache_shapes(self) -> list[CacheShape]:
        """What each layer keeps in a sampler's KV cache."""
        return [module.cache_shape for module in self.modules() if isinstance(module, CompressedAttention)]

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of a token's entries, and of its share of the window slots, over all layers."""
        values = sum(shape.values_per_slot + WINDOW_SHARE * shape.values_per_window_slot for shape in self.cache_shapes)
        return math.ceil(values) * torch.bfloat16.itemsize

    @staticmethod
    def tensor_name(stored: str) -> str:
        name = stored
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def check(self, read: Callable[[str], Tensor]) -> None:
        """Refuse a hash table that would send a token to no expert, or to one twice."""
        for moe in self.modules():
            if not isinstance(moe, MoE) or moe.table is None:
                continue
            (name,) = moe.table.tensors
            ids = read(name).sort().values
            has_repeats = (ids[:, 1:] == ids[:, :-1]).any()
            if ids.min() < 0 or ids.max() >= moe.choice.experts or has_repeats:
                raise InvalidInputError(f"{name} must give each token different experts, below {moe.choice.experts}")

    def begin(self, batch: Batch) -> State:
        """Start every stream as a copy of the embedding."""
        embeddings, _ = super().begin(batch)
        return (embeddings[:, None].repeat(1, self._streams.count, 1),)

    def compact(self, state: State) -> State:
        return state

    def end(self, state: State, batch: Batch) -> Tensor:
        (streams,) = state
        return self.norm(streams, batch).x

    @property
    def boundary(self) -> Boundary:
        return [CrossingTensor(row_shape=(self._streams.count, self.hidden_size), dtype=torch.bfloat16)]

    def leave(self, state: State, batch: Batch) -> Sequence[Tensor]:
        return state

    def enter(self, crossed: Sequence[Tensor], batch: Batch) -> State:
        return tuple(crossed)


def _check_supported(config: Config) -> None:
    require(config, hidden_act="silu", n_shared_experts=1, num_key_value_heads=1, mlp_bias=False, norm_topk_prob=True)
    if config.scoring_func not in _SCORING_FUNCTIONS or config.num_attention_heads % config.o_groups:
        raise UnsupportedError(
            f"scoring_func must be {' or '.join(_SCORING_FUNCTIONS)}, and o_groups must divide the heads"
        )


def _attention_shape(config: Config) -> CompressedShape:
    return CompressedShape(
        heads=config.num_attention_heads,
        head_size=config.head_dim,
        query_rank=config.q_lora_rank,
        output_groups=config.o_groups,
        group_rank=config.o_lora_rank,
        window=config.sliding_window,
        index_heads=config.index_n_heads,
        index_size=config.index_head_dim,
        index_top_k=config.index_topk,
        eps=float(config.rms_norm_eps),
    )


def _stream_shape(config: Config) -> StreamShape:
    return StreamShape(
        count=config.hc_mult,
        hidden=config.hidden_size,
        rounds=config.hc_sinkhorn_iters,
        floor=float(config.hc_eps),
        eps=float(config.rms_norm_eps),
    )
