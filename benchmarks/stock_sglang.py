"""SGLang without the plugin, as the peer. Run as `stock_sglang.py sampler serve --model M --port P -- FLAGS`.

It uses its compiled kernels where they are installed. Without them it gets Triton attention and a Triton RMSNorm.
"""

import sys

import torch

from samebits.sglang_plugin import server

BARE = "sgl_kernel" in server.MISSING


def _supply_missing_kernels() -> None:
    import sgl_kernel.utils
    import triton
    import triton.language as tl

    @triton.jit
    def norm(x, residual, weight, out, stride, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
        row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
        values = tl.load(x + row * stride + i, i < SIZE, 0.0).to(tl.float32)
        if residual is not None:
            values += tl.load(residual + row * SIZE + i, i < SIZE, 0.0)
            tl.store(residual + row * SIZE + i, values, i < SIZE)
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
        tl.store(out + row * SIZE + i, values * tl.load(weight + i, i < SIZE), i < SIZE)

    def launch(x, residual, weight, eps, out):
        norm[(len(x),)](x, residual, weight, out, x.stride(0), eps, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return out

    sgl_kernel.utils.is_arch_support_pdl = lambda: torch.cuda.get_device_capability()[0] >= 9
    sgl_kernel.fused_add_rmsnorm = lambda x, residual, weight, eps=1e-6, **_: launch(x, residual, weight, eps, x)
    sgl_kernel.rmsnorm = lambda x, weight, eps=1e-6, out=None, **_: launch(
        x, None, weight, eps, x.new_empty(x.shape) if out is None else out
    )

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # This asks a library that is not installed about a kernel that Hopper does not have.
    HookRegistry.register("sglang.srt.layers.dual_gemm.DualGemm._select_mode", lambda *_, **__: None, HookType.REPLACE)


if BARE and torch.cuda.is_available():
    _supply_missing_kernels()

if __name__ == "__main__":
    _, _, _, _, model, _, port, _, *flags = sys.argv
    if BARE:
        flags += [
            "--attention-backend",
            "triton" if torch.cuda.is_available() and "cpu" not in flags else "torch_native",
        ]
        print("stock SGLang lacks its compiled kernels")
    server.main(
        ["--model-path", model, "--port", port, "--skip-tokenizer-init", "--disable-prefill-cuda-graph", *flags]
    )
