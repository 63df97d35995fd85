"""The trainer's peer: LoRA training with transformers and PEFT. Run it as `peer_trainer.py MODEL VARIANT`.

It reads one `Job` a line, as JSON, and prints the seconds of each. It then waits for the next, so that the caller can
read its memory. The variants are "plain", "liger", and the two in `LEFT_TO_THE_COMPILER`.
"""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Sequence

import peft
import torch
import transformers
from common import HAS_GPU, LORA_RANK, TOKEN_BUDGET, elapsed_seconds, steady_seconds
from peer_jobs import Job
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = "cuda" if HAS_GPU else "cpu"
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
# The variants that use torch.compile, and the patches of Liger's that each goes without. "swiglu" covers the experts.
LEFT_TO_THE_COMPILER = {"compile": ["rope", "rms_norm", "swiglu"], "both": ["rope", "rms_norm"]}
# The fastest comes first.
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def fla_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str, **_options: object
) -> torch.Tensor:
    """Convolve x [sequences, channels, length] with the `fla` library's kernel, which wants the channels last."""
    from fla.modules.causal_conv1d import causal_conv1d

    out, _ = causal_conv1d(x.mT, weight, bias, activation=activation)
    return out.mT


def use_flash_linear_attention(family: str) -> None:
    """Let Qwen3.5 use the fast Gated DeltaNet kernels of the `fla` library."""
    # It refuses older Tritons on Hopper, where one of its gradients is wrong. Only its time counts here.
    importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    if not importlib.util.find_spec("causal_conv1d"):
        modeling.causal_conv1d_fn = fla_convolution
    # Under torch 2.11's compiler, transformers takes its slow references in place of these libraries.
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        setattr(modeling, name, torch.compiler.disable(getattr(modeling, name)))


def use_liger(family: str, variant: str) -> None:
    """Patch transformers with those of Liger's kernels that the variant uses."""
    from liger_kernel import transformers as liger

    apply_patches = getattr(liger, f"apply_liger_kernel_to_{family}", None)
    if apply_patches is None:
        print(f"Liger has nothing for {family}.", file=sys.stderr)
        return
    if variant in LEFT_TO_THE_COMPILER:
        skipped = LEFT_TO_THE_COMPILER[variant]
    elif "3_5" in family:
        skipped = ["rope"]  # Liger's RoPE is not Qwen3.5's
    else:
        skipped = []
    apply_patches(**dict.fromkeys(skipped, False))


def load_base_model(folder: str, config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    """Load a checkpoint. transformers has no backward pass through a quantised one, so that gets random bf16."""
    quantisation = vars(config).pop("quantization_config", None)
    if not quantisation:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE, device_map=DEVICE)
    with torch.device(DEVICE):
        base = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    for name, buffer in base.named_buffers():
        if name.endswith("tid2eid"):  # a hash router's table
            buffer.random_(config.n_routed_experts)
    return base


def add_lora(base: transformers.PreTrainedModel, *, compiled: bool) -> peft.PeftModel:
    """Put LoRA on the modules that our trainer adapts: the experts, and every linear layer but the indexer's."""
    target_modules = [
        f"model.{name}"
        for name, module in base.model.named_modules()
        if type(module) is torch.nn.Linear and "indexer" not in name
    ]
    expert_parameters = [name for name, _ in base.named_parameters() if ".experts." in name]
    config = peft.LoraConfig(r=LORA_RANK, target_modules=target_modules, target_parameters=expert_parameters or None)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    if compiled:
        for layer in base.model.layers:
            if expert_parameters:  # PEFT gives them a new class in each pass, which would be compiled again each time
                layer.mlp.experts.forward = torch.compiler.disable(layer.mlp.experts.forward)
            layer.compile(dynamic=False)
    return model


def train_step(model: peft.PeftModel, tokens: torch.Tensor, *, prompt_length: int) -> float:
    """Run a forward and a backward pass on tokens [sequences, length], and return the loss.

    As in our trainer, the loss is read while a GPU is still in the backward pass, so that it never idles.
    """
    labels = tokens[:, prompt_length:].contiguous()
    # The prompt needs no logits. `logits_to_keep` would give Liger's loss a strided tensor, which it refuses.
    final_norm = model.get_base_model().model.norm
    with final_norm.register_forward_hook(lambda _norm, _inputs, hidden: hidden[:, prompt_length:].contiguous()):
        loss = model(input_ids=tokens, labels=labels, use_cache=False).loss
    host_loss = loss.detach().to("cpu", non_blocking=True)
    loss_arrived = torch.cuda.current_stream().record_event() if loss.is_cuda else None
    loss.backward()
    if loss_arrived:
        loss_arrived.synchronize()
    return host_loss.item()


def time_job(model: peft.PeftModel, job: Job) -> float:
    """Return the seconds of a job, in micro-batches of our trainer's token budget."""
    if job.recomputes:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    else:
        model.gradient_checkpointing_disable()
    torch.cuda.empty_cache()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (job.sequences, job.length), device=DEVICE)
    micro_batches = tokens.split(max(1, TOKEN_BUDGET // job.length))

    def run(batches: Sequence[torch.Tensor] = micro_batches) -> None:
        for micro_batch in batches:
            train_step(model, micro_batch, prompt_length=job.prompt_length)
        if job.with_optimizer:
            optimizer.step()
            optimizer.zero_grad()
            trained[0].sum().item()  # waits for a GPU

    with sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
        if not job.with_optimizer:
            return steady_seconds(run)
        run(micro_batches[:2])  # compiles kernels, and makes the gradients and the optimizer's state
        return elapsed_seconds(run)


def main() -> None:
    folder, variant = sys.argv[1:]
    config = AutoConfig.from_pretrained(folder)
    family = config.model_type.removesuffix("_text")
    if "3_5" in family and importlib.util.find_spec("fla"):
        use_flash_linear_attention(family)
    if variant != "plain":
        use_liger(family, variant)
    base = load_base_model(folder, config)
    model = add_lora(base, compiled=variant in LEFT_TO_THE_COMPILER)
    for line in sys.stdin:
        print(time_job(model, Job(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
