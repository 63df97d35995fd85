"""Small model configs, whose sizes are no multiples of any kernel's tile.

`CONFIGS` has the dense families, `SPARSE` the newer Qwen families, and `FRONTIER` GLM-5.2 and DeepSeek-V4.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

BASE = {
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 301,
    "max_position_embeddings": 2304,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
QWEN3 = {**BASE, "model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": True, "attention_bias": True}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 576}
CONFIGS = {
    "qwen3": QWEN3,
    "qwen2-yarn": {**BASE, "model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": YARN},
    "llama3": {**BASE, "model_type": "llama", "rope_scaling": {**LLAMA3_ROPE, "original_max_position_embeddings": 64}},
    "llama-biased": {**BASE, "model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
}

MIXTURE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
HYBRID = {
    **BASE,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
QWEN3_5_MOE = {**HYBRID, **MIXTURE, "model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
SPARSE = {
    "qwen3-moe": {**QWEN3, **MIXTURE, "model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3.5": {**HYBRID, "model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE, "vision_config": VISION},
}

ROUTED = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "num_hidden_layers": 4}
INDEXER = {"q_lora_rank": 40, "index_n_heads": 5, "index_head_dim": 24}
GLM = {
    **BASE,
    **ROUTED,
    **INDEXER,
    "model_type": "glm_moe_dsa",
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "index_topk": 70,
    "index_topk_pattern": "FFSF",  # the third layer shares the second one's selection
}
DEEPSEEK = {
    **{name: value for name, value in BASE.items() if name != "intermediate_size"},
    **ROUTED,
    **INDEXER,
    "model_type": "deepseek_v4",
    "num_key_value_heads": 1,
    "head_dim": 40,
    "qk_rope_head_dim": 10,
    "o_groups": 3,
    "o_lora_rank": 20,
    "sliding_window": 18,
    "index_topk": 9,
    "compress_ratios": [0, 4, 128, 4],  # a layer of each kind of attention
    "compress_rate_hca": 24,
    "num_hash_layers": 1,
    "swiglu_limit": 1.5,  # so low that the clamp is reached
    "rope_scaling": YARN,
    "hc_sinkhorn_iters": 4,
}
FRONTIER = {"glm": GLM, "deepseek": DEEPSEEK}

EVERY_FAMILY = CONFIGS | SPARSE | FRONTIER


def sampler_flags():
    """SGLang's flags for one of these models. On a GPU, other servers may be taking memory while it measures."""
    flags = ["--chunked-prefill-size", 64, "--max-total-tokens", 16384]
    if torch.cuda.is_available():
        flags += ["--cuda-graph-bs-decode", 1, 24, "--max-running-requests", 24, "--max-mamba-cache-size", 200]
        flags += ["--mem-fraction-static", 0.99]
    return flags


def write_tokenizer(folder, vocabulary):
    """Token n is the word "<n>"."""
    tokenizer = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(vocabulary)}, "<0>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<2>").save_pretrained(folder)


def write_byte_tokenizer(folder, vocabulary):
    """After three special tokens come the 256 bytes, and then numbers. So it can spell whatever a grammar asks for."""
    pieces = ["</think>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [str(number) for number in range(10, 10 + vocabulary - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["</think>"])
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special).save_pretrained(folder)
