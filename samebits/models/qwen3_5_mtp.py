"""Qwen3.5's multi-token prediction (MTP) layer, which a sampler can draft with. No logprob depends on it.

From the model's final hidden state at one position and the embedding of the next token, it predicts the hidden state at
that next position. The model's own LM head then gives a guess at the token after it.
"""

import copy

import torch
from torch import Tensor, nn

from samebits.batch import Batch
from samebits.layers.attention import Attention
from samebits.layers.linear import Linear
from samebits.layers.norm import AddNorm
from samebits.models.config import Config
from samebits.models.qwen3_5 import Qwen35

STORED_PREFIX = "mtp."  # of its tensors in a checkpoint. The layer knows them by "model." in that place.


class MtpLayer(nn.Module):
    """One decoder layer with full attention. It is layer 0 of a KV cache of its own."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        one_layer_config = copy.deepcopy(config)
        vars(one_layer_config).update(num_hidden_layers=1, layer_types=["full_attention"])
        one_layer_model = Qwen35(one_layer_config, device)
        hidden = config.hidden_size

        def norm(name: str) -> AddNorm:
            return AddNorm(name, size=hidden, eps=config.rms_norm_eps, gain_offset=Qwen35.gain_offset)

        self.embedding_norm = norm("model.pre_fc_norm_embedding")
        self.hidden_norm = norm("model.pre_fc_norm_hidden")
        self.fc = Linear(2 * hidden, {"model.fc": hidden})
        (self.block,) = one_layer_model.layers
        self.norm = one_layer_model.norm
        (attention,) = (module for module in self.block.modules() if isinstance(module, Attention))
        self.attention_shape = attention.shape

    def forward(self, hidden: Tensor, next_embeddings: Tensor, batch: Batch) -> Tensor:
        """Return the predicted hidden states. All three tensors are [rows, hidden]."""
        parts = [self.embedding_norm(next_embeddings, None, batch).normed, self.hidden_norm(hidden, None, batch).normed]
        residual, branch = self.block(self.fc(torch.cat(parts, dim=1), batch), None, batch)
        return self.norm(residual, branch, batch).normed
