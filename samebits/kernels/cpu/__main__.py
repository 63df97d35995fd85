"""`python -m samebits.kernels.cpu` compiles the kernels into the disk cache, so that no first request waits for it."""

import torch

from samebits.head import unfiltered
from samebits.kernels import select
from samebits.kernels.interface import Heads, Sequences

kernels = select("cpu")
x, zero = torch.ones(1, 48, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int64)
cache = x[:, :16].view(1, 1, 16).clone()
kernels.swiglu(kernels.add_norm(x, x, x[0], 1e-6)[1])
queries = kernels.rotate(x, Heads(1, 1, 16, torch.ones(1, 16), None, None, 1e-6), zero, cache, cache, zero)
kernels.attend(queries, cache, cache, Sequences.packed([1], kernels.device))
logits = kernels.product(x, x, dtype=torch.float32)
distribution = kernels.distribution(logits, unfiltered(1, kernels.device))
kernels.logprobs(logits, distribution, kernels.draw(logits, distribution, zero, zero))
