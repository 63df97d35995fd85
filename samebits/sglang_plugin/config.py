"""The config as SGLang is shown it. SGLang only sizes its caches by it: the plugin reads the model's own."""

from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase, get_model_config_parser
from transformers import LlamaConfig

from samebits.checkpoint import read_config
from samebits.models import FAMILIES

SHARED_KEYS = "SamebitsSharedKeysForCausalLM"


class ConfigParser(ModelConfigParserBase):
    def parse(self, model: str | Path, *args: Any, **kwargs: Any) -> Any:
        own = read_config(Path(model))
        if widths := FAMILIES[own.model_type](own, torch.device("meta")).cache_widths:
            # Under its own name, SGLang would give it a quantised cache in the layout of its own kernels.
            kept = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings", "num_experts_per_tok")
            return LlamaConfig(
                architectures=[SHARED_KEYS],
                **{name: getattr(own, name) for name in (*kept, "bos_token_id", "eos_token_id")},
                **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1),
                head_dim=widths[0],
                v_head_dim=widths[1],
            )
        config = get_model_config_parser("hf").parse(model, *args, **kwargs)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        return config
