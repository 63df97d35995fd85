"""The config that SGLang is shown. SGLang only sizes its caches by it: the plugin's model reads the real one.

It is made from transformers' reading of config.json, so that SGLang cannot read that file in another way.
"""

from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase, register_model_config_parser
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.configs.qwen3_next import HybridLayerType
from transformers import LlamaConfig, PretrainedConfig

from samebits.loading.checkpoint import read_config
from samebits.models import FAMILIES
from samebits.models.deepseek_v4 import DeepseekV4
from samebits.sglang_plugin import NAME, window_pool

# The architecture that is shown for a model whose heads all share one key and value, as in MLA.
SHARED_KEYS = "SamebitsSharedKeysForCausalLM"

_COMMON_FIELDS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "bos_token_id",
    "eos_token_id",
    "num_experts_per_tok",
)
_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads")
_RECURRENT_STATE_FIELDS = (
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
)


class _HybridConfig(Qwen3_5TextConfig):
    """A config with Gated DeltaNet layers, from whose class SGLang learns that it must keep recurrent states.

    SGLang's own class knows only a regular pattern of layers, under a name that `save_pretrained` does not write.
    """

    def __init__(self, **fields: Any) -> None:  # transformers would otherwise generate one that skips its parent's
        super().__init__(**fields)

    @property
    def layers_block_type(self) -> list[str]:
        """Each layer's kind, in SGLang's words."""
        return [HybridLayerType[kind].value for kind in self.kinds_of_layers]


def _fields(config: PretrainedConfig, names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of the named fields that the config has."""
    return {name: getattr(config, name) for name in names if hasattr(config, name)}


class ConfigParser(ModelConfigParserBase):
    """SGLang calls this in place of its own reading of config.json."""

    def parse(self, model: str | Path, *args: object, **kwargs: object) -> PretrainedConfig:
        """Return a config under which SGLang allocates exactly the caches that the model in this folder needs."""
        real_config = read_config(Path(model))
        family = FAMILIES[real_config.model_type]
        meta_model = family(real_config, torch.device("meta"))
        fields = _fields(real_config, _COMMON_FIELDS)
        fields["max_position_embeddings"] = meta_model.context_length

        if meta_model.cache_widths:
            # Under the model's own name, SGLang would give it a quantised cache in the layout of its own kernels.
            key_width, value_width = meta_model.cache_widths
            fields |= {"head_dim": key_width, "v_head_dim": value_width}
            if isinstance(meta_model, DeepseekV4):
                fields |= window_pool.config_fields(meta_model.cache_shapes)
            return LlamaConfig(architectures=[SHARED_KEYS], num_attention_heads=1, num_key_value_heads=1, **fields)

        fields["architectures"] = [family.architectures[real_config.model_type]]
        fields["head_dim"] = _head_size(real_config)
        fields |= _fields(real_config, _HEAD_FIELDS)
        if meta_model.recurrent:
            fields |= _fields(real_config, _RECURRENT_STATE_FIELDS)
            return _HybridConfig(kinds_of_layers=real_config.layer_types, **fields)

        fields["layer_types"] = ["full_attention"] * real_config.num_hidden_layers
        config_class = type(real_config)
        shown_config = config_class()
        shown_config.update(fields)
        return shown_config


def _head_size(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def register_config_parser() -> None:
    """Make `--model-config-parser samebits` mean `ConfigParser`."""
    register_model_config_parser(NAME)(ConfigParser)
