"""The gated MLP, SwiGLU (Shazeer, 2020): `down(silu(gate(x)) * up(x))`."""

import torch
from torch import Tensor

from samebits import ops
from samebits.batch import Batch, MixedLora
from samebits.distributed.group import span
from samebits.layers.branch import Branch, Share
from samebits.layers.linear import Linear


def clamped(gate_up: Tensor, limit: float | None) -> Tensor:
    """Apply DeepSeek-V4's `swiglu_limit` to [rows, 2 * inner]: to the gate from above, and to up on both sides."""
    if limit is None:
        return gate_up
    gate, up = gate_up.chunk(2, dim=1)
    return torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], dim=1)


class GatedMlp(Branch):
    """A dense MLP or a shared expert, with `inner` columns. gate_proj and up_proj run as one matmul."""

    in_proj: Linear
    out_proj: Linear

    def __init__(self, name: str, *, hidden: int, inner: int, bias: bool = False, limit: float | None = None) -> None:
        super().__init__()
        self.name = name
        self.most_shares = inner
        self._limit = limit
        self.in_proj = Linear(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias=bias)
        self.out_proj = Linear(inner, {f"{name}.down_proj": hidden}, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Map x [rows, hidden] to [rows, hidden]. All paths have the same bits, and differ in speed and memory."""
        trained_gate_up = self.in_proj.trained(batch)
        trained_down = self.out_proj.trained(batch)
        if trained_gate_up and trained_down and self._limit is None:
            return ops.adapted_mlp(batch.kernels, x, gate_up=trained_gate_up, down=trained_down)

        lora = None if isinstance(batch.lora, MixedLora) else batch.lora.get(self.in_proj.name)
        if lora and self._limit is None and not batch.tracer and not torch.is_grad_enabled():
            half = ops.activate(batch.kernels, x, weight=self.in_proj.matrix, bias=self.in_proj.bias, lora=lora)
            return self.out_proj(half.activated, batch)

        gate_up = clamped(self.in_proj(x, batch), self._limit)
        if gate_up.requires_grad:
            return self.out_proj(gate_up, batch, gated=True)

        activated = batch.traced(f"{self.name}.swiglu", batch.kernels.swiglu(gate_up))
        return self.out_proj(activated, batch)

    def share(self, count: int, index: int) -> Share:
        columns = span(self.most_shares, count, index)
        return Share(in_proj=[columns, columns], out_proj=columns)
