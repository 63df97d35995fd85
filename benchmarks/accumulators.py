"""How fast a CPU emulates the `hopper` accumulator, beside its own `fma`, on SmolLM2-135M's products."""

from functools import partial

import torch
from peer_trainer import median_seconds

from samebits.kernels import select

PRODUCTS = [(576, 960), (576, 576), (576, 3072), (1536, 576)]  # inputs, outputs

if __name__ == "__main__":
    for rows in (1, 64, 512):
        pairs = [(torch.randn(rows, k).bfloat16(), torch.randn(n, k).bfloat16()) for k, n in PRODUCTS]
        work = 2e-9 * rows * sum(k * n for k, n in PRODUCTS)
        fma, hopper = (
            work / sum(median_seconds(partial(select("cpu", name).product, *pair), 15) for pair in pairs)
            for name in ("fma", "hopper")
        )
        print(f"{rows} rows: fma {fma:.1f} GFLOP/s, hopper {hopper:.1f}, ratio {hopper / fma:.2f}")
