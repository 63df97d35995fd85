"""What every family shares: an embedding, a stack of layers, a final norm and the LM head.

A model is written once, for one device. The trainer, the sampler and replay differ only in the `Batch` that they pass,
and parallelism is applied from outside.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.batch import Batch, Lora, ReplacedWeights
from samebits.head.contract import Contract
from samebits.head.records import Head
from samebits.kernels.records import LoraTerm
from samebits.layers import rope
from samebits.layers.attention import Attention
from samebits.layers.branch import Branch
from samebits.layers.checkpoint_layer import StoredTensor
from samebits.layers.gated_deltanet import GatedDeltaNet
from samebits.layers.linear import Linear, MatmulLayer, TargetModule
from samebits.layers.moe import MoE
from samebits.layers.norm import AddNorm
from samebits.layers.routing_replay import RoutingShape
from samebits.models.config import Config

# What one layer hands to the next. Unless a family says otherwise, it is the residual stream, and the last branch's
# output or None, which the next norm adds to it. It is a plain tuple, since FSDP2 looks through a layer's arguments.
State = tuple[Any, ...]


class CrossingTensor(NamedTuple):
    """A tensor that goes from one pipeline stage to the next."""

    row_shape: tuple[int, ...]
    dtype: torch.dtype


Boundary = Sequence[CrossingTensor]

_EMBEDDING = "model.embed_tokens"
_SPARE_POSITIONS = 8  # a scheduler that overlaps steps runs a little past a request's end


class LanguageModel(nn.Module):
    """A decoder-only model. A family must give its `architectures` and `_make_layers`.

    Its weights start on the meta device, so that parallelism can be applied before they are loaded. `device` is where
    its RoPE tables go.
    """

    architectures: ClassVar[Mapping[str, str]]  # the name of transformers' class, by model type
    contract: ClassVar[Contract] = Contract()  # where the LM head's values round
    gain_offset: ClassVar[float] = 0.0  # added to its norms' weights

    # `_make_layers` sets these.
    identity: dict[str, object]  # the settings that change bits. The fingerprint hashes them, keys and all.
    context_length: int
    cache_widths: tuple[int, int] | None = None  # of a token in a layer's two buffers, if all heads share the KV cache

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        self.vocabulary = config.vocab_size
        self.hidden_size = config.hidden_size

        # A tied model holds the weight once, in the LM head.
        self.embed_tokens: StoredTensor | None = None
        if not config.tie_word_embeddings:
            self.untie()
        self.layers = nn.ModuleList(self._make_layers(config, device))
        self.norm = self._make_norm(config)
        tied_to = _EMBEDDING if config.tie_word_embeddings else None
        self.lm_head = Linear(self.hidden_size, {"lm_head": self.vocabulary}, stored_as=tied_to)

        self._replaced_embedding: Tensor | None = None
        self.routing = self._routing_shape()
        self.recurrent = any(isinstance(module, GatedDeltaNet) for module in self.modules())

    # Building and loading

    def _make_layers(self, config: Config, device: torch.device) -> Iterable[nn.Module]:
        """Return the decoder layers. Each is called as `layer(*state, batch)`, and returns the next `State`."""
        raise NotImplementedError

    def _make_norm(self, config: Config) -> nn.Module:
        return AddNorm("model.norm", size=self.hidden_size, eps=config.rms_norm_eps, gain_offset=self.gain_offset)

    def _rope_table(self, options: rope.RopeOptions, size: int, device: torch.device) -> Tensor:
        """Return the RoPE table for the whole context. A model that will never run gets an empty one."""
        positions = 0 if device.type == "meta" else self.context_length + _SPARE_POSITIONS
        return rope.table(options, size, positions).to(device)

    def _routing_shape(self) -> RoutingShape | None:
        moe_layers = [module for module in self.modules() if isinstance(module, MoE)]
        if not moe_layers:
            return None
        choice = moe_layers[0].choice
        return RoutingShape(
            layers=len(self.layers),
            count=choice.count,
            experts=choice.experts,
            routed=[moe.layer for moe in moe_layers],
        )

    def untie(self) -> None:
        """Give the embedding a weight of its own, even if the LM head is read from the same tensor."""
        self.embed_tokens = StoredTensor(f"{_EMBEDDING}.weight", self.vocabulary, self.hidden_size)

    @staticmethod
    def tensor_name(stored: str) -> str:
        """Return transformers' name for a checkpoint's tensor."""
        return stored

    def check(self, read: Callable[[str], Tensor]) -> None:
        """Refuse a checkpoint whose values the kernels could not take. `read` gives a tensor by its name."""

    # The forward pass

    def forward(self, batch: Batch) -> Tensor:
        """Return each row's final, normed hidden state, as [rows, hidden]. `samebits.head` takes it from there."""
        with self.reading(batch.lora):
            return self.end(self.through_layers(self.begin(batch), batch), batch)

    @contextmanager
    def reading(self, lora: Lora) -> Iterator[None]:
        """Have the embedding and the small tensors, such as norms, give the values that `lora` replaces them by.

        Matmuls need none of this, since they look their weights up in the batch.
        """
        if not isinstance(lora, ReplacedWeights):
            yield
            return
        with ExitStack() as replacements:
            for layer in self.modules():
                if not isinstance(layer, StoredTensor) or layer.tensors[0] not in lora.matrices:
                    continue
                (name,) = layer.tensors
                values = cast(Tensor, lora.matrices[name])
                if lora.leaves and torch.is_grad_enabled():
                    values = ops.with_leaf(values, lora.leaves[name])
                replacements.enter_context(layer.replaced(values))
            self._replaced_embedding = cast(Tensor | None, lora.matrices.get(self._embedding_name))
            replacements.callback(setattr, self, "_replaced_embedding", None)
            yield

    @property
    def _embedding_name(self) -> str:
        """The key in `ReplacedWeights` of the table that `look_up` reads."""
        return self.embed_tokens.tensors[0] if self.embed_tokens else "lm_head"

    def look_up(self, tokens: Tensor) -> Tensor:
        """Return the embeddings [rows, hidden] of these tokens."""
        if self._replaced_embedding is not None:
            return self._replaced_embedding[tokens]
        table = self.embed_tokens or self.lm_head
        return table.weight[tokens]

    def begin(self, batch: Batch) -> State:
        """Return the state before the first layer."""
        embeddings = self.look_up(batch.tokens)
        if isinstance(batch.lora, ReplacedWeights) and self._embedding_name in batch.lora.leaves:
            embeddings = ops.embedded(embeddings, batch.tokens, leaf=batch.lora.leaves[self._embedding_name])
        return batch.traced(_EMBEDDING, embeddings), None

    def through_layers(self, state: State, batch: Batch) -> State:
        """Run the layers that this rank holds."""
        for layer in self.layers:
            state = layer(*state, batch)
        return state

    def compact(self, state: State) -> State:
        """Return the state in as few tensors as give the next layer the same bits."""
        residual, branch = state
        if branch is None:
            return state
        return residual + branch, None  # the next norm would round this sum first

    def end(self, state: State, batch: Batch) -> Tensor:
        """Turn the state after the last layer into hidden states [rows, hidden]."""
        residual, branch = state
        return self.norm(residual, branch, batch).normed

    def head(self, lora: Mapping[str, LoraTerm]) -> Head:
        """Return the LM head, with this adapter's LoRA term or replaced weight for it."""
        name = self.lm_head.name
        if isinstance(lora, ReplacedWeights) and name in lora.matrices:
            return Head(cast(Tensor, lora.matrices[name]), contract=self.contract, leaf=lora.leaves.get(name))
        return Head(self.lm_head.weight, lora.get(name), self.contract)

    # Between pipeline stages

    @property
    def boundary(self) -> Boundary:
        """The tensors that `leave` gives and `enter` takes."""
        return [CrossingTensor(row_shape=(self.hidden_size,), dtype=torch.bfloat16)]

    def leave(self, state: State, batch: Batch) -> Sequence[Tensor]:
        """Turn the state after a stage's last layer into the tensors that cross to the next stage."""
        residual, _ = self.compact(state)
        return [residual]

    def enter(self, crossed: Sequence[Tensor], batch: Batch) -> State:
        """Turn the tensors that crossed into the state before a stage's first layer."""
        return crossed[0], None

    # What this rank holds

    @property
    def matmuls(self) -> list[MatmulLayer]:
        return [module for module in self.modules() if isinstance(module, MatmulLayer)]

    @property
    def branches(self) -> list[Branch]:
        return [module for module in self.modules() if isinstance(module, Branch)]

    @property
    def lora_targets(self) -> dict[str, TargetModule]:
        """The target modules that this rank runs, by name."""
        return {target.name: target for matmul in self.matmuls for target in matmul.lora_targets}

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of a token's keys and values in the KV cache, over all layers."""
        if self.cache_widths:
            values = sum(self.cache_widths) * len(self.layers)
        else:
            shapes = [module.shape for module in self.modules() if isinstance(module, Attention)]
            values = sum(2 * shape.kv_heads * shape.head_size for shape in shapes)
        return values * torch.bfloat16.itemsize
