"""The CPU's kernels: numba and numpy for the forward pass, and torch for the backward pass.

`backend.py` implements `interface.Kernels`, by handing tensors to the files that are named for each operation.
Beneath those:

- `scalar.py` has bf16 rounding, exp and log.
- `vector.py` has the matmul's inner loops, and `hopper.py` emulates an H100's tensor cores. Both are written in
  LLVM IR, which `llvm.py` introduces.
- `blocks.py` cuts the backward pass's work up for threads.
- `jit.py` sets numba up, and `arrays.py` shows it tensors as numpy arrays.
"""

from samebits.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
