"""Small model configs. Their sizes are no multiples of any tile."""

from tokenizers import Tokenizer, models, pre_tokenizers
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


def write_tokenizer(folder, vocabulary):
    """Token n is the word "<n>"."""
    tokenizer = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(vocabulary)}, "<0>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<2>").save_pretrained(folder)
