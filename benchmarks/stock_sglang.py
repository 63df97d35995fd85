"""SGLang without the plugin, as the peer. Run as `stock_sglang.py sampler serve --model M --port P -- FLAGS`.

It uses its compiled kernels where they are installed. Without them it gets Triton attention, a Triton RMSNorm, and
SGLang's own Triton and just-in-time kernels for experts.
"""

import pkgutil
import sys

import torch

from samebits.sglang_plugin import server

BARE = "sgl_kernel" in server.MISSING
OWN_KERNELS = {
    "moe_sum_reduce": "fused_moe_triton_kernels:moe_sum_reduce_triton",
    "moe_align_block_size": "moe_align:moe_align_block_size",
}


def _supply_missing_kernels() -> None:
    import sgl_kernel.utils
    import triton
    import triton.language as tl

    @triton.jit
    def norm(x, residual, weight, out, stride, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr):
        row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
        values = tl.load(x + row * stride + i, i < SIZE, 0.0).to(tl.float32)
        if residual is not None:
            values += tl.load(residual + row * SIZE + i, i < SIZE, 0.0)
            tl.store(residual + row * SIZE + i, values, i < SIZE)
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
        tl.store(out + row * SIZE + i, values * (tl.load(weight + i, i < SIZE).to(tl.float32) + OFFSET), i < SIZE)

    def launch(x, residual, weight, eps, out, offset):
        norm[(len(x),)](
            x, residual, weight, out, x.stride(0), eps, x.shape[1], triton.next_power_of_2(x.shape[1]), offset
        )
        return out

    sgl_kernel.utils.is_arch_support_pdl = lambda: torch.cuda.get_device_capability()[0] >= 9

    def supply_norms(prefix, offset):
        def fused(x, residual, weight, eps=1e-6, **_):
            return launch(x, residual, weight, eps, x, offset)

        def plain(x, weight, eps=1e-6, out=None, **_):
            return launch(x, None, weight, eps, x.new_empty(x.shape) if out is None else out, offset)

        setattr(sgl_kernel, f"{prefix}fused_add_rmsnorm", fused)
        setattr(sgl_kernel, f"{prefix}rmsnorm", plain)

    supply_norms("", 0)
    supply_norms("gemma_", 1)
    for name, target in OWN_KERNELS.items():
        setattr(
            sgl_kernel, name, lambda *a, target=target: pkgutil.resolve_name(f"sglang.kernels.ops.moe.{target}")(*a)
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
