"""transformers and PEFT, as the peer: `peer_trainer.py MODEL VARIANT LENGTH`. It prints a step's seconds, and waits."""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable

import torch
from common import GPU

RANK, SEQUENCES = 32, 2
# The compiled variants, and the patches of Liger's that each leaves to the compiler. "swiglu" covers the experts.
COMPILED = {"compile": ["rope", "rms_norm", "swiglu"], "both": ["rope", "rms_norm"]}


def median_seconds(work: Callable[[], object], repeats: int = 5, warm_ups: int = 2) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def steady_seconds(step: Callable[[], object]) -> float:
    """From one step's end to the next one's, in an unbroken run, so that each interval holds a whole step."""
    return median_seconds(step, 9, 4) if GPU else median_seconds(step)


def main(folder: str, variant: str, length: str) -> None:
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config = AutoConfig.from_pretrained(folder)
    family = config.model_type.removesuffix("_text")
    if "3_5" in config.model_type and importlib.util.find_spec("fla"):
        # It refuses older Tritons on Hopper, where one of its gradients is wrong. Only its time counts here.
        importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True
        # Under torch 2.11's compiler, transformers takes its slow references in place of these libraries.
        modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
            setattr(modeling, name, torch.compiler.disable(getattr(modeling, name)))
    if variant != "plain":
        from liger_kernel import transformers as liger

        # Liger's RoPE is not Qwen3.5's.
        without = COMPILED.get(variant, ["rope"] * ("3_5" in config.model_type))
        if patch := getattr(liger, f"apply_liger_kernel_to_{family}", None):
            patch(**dict.fromkeys(without, False))
        else:
            print(f"Liger has nothing for {config.model_type}.", file=sys.stderr)
    if vars(config).pop("quantization_config", None):  # it has no backward pass through those, so it gets bf16
        with torch.device(device):
            base = AutoModelForCausalLM.from_config(config, dtype=dtype)
        for table in (x for name, x in base.named_buffers() if name.endswith("tid2eid")):
            table.random_(config.n_routed_experts)
    else:
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
    linear = [name for name, m in base.model.named_modules() if type(m) is torch.nn.Linear and "indexer" not in name]
    experts = [name for name, weight in base.named_parameters() if ".experts." in name]
    lora = peft.LoraConfig(
        r=RANK, target_modules=[f"model.{name}" for name in linear], target_parameters=experts or None
    )
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).train()
    if variant in COMPILED:
        for layer in base.model.layers:
            if experts:  # PEFT gives them a new class in each pass, which the compiler would compile again each time
                layer.mlp.experts.forward = torch.compiler.disable(layer.mlp.experts.forward)
            layer.compile()
    tokens = torch.randint(base.config.vocab_size, (SEQUENCES, int(length)), device=device)

    def step() -> float:
        """As in our trainer, the loss is read while a GPU is still in the backward pass, so that it never idles."""
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        fetched = loss.detach().to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream().record_event() if loss.is_cuda else None
        loss.backward()
        if arrival:
            arrival.synchronize()
        return fetched.item()

    print(steady_seconds(step), flush=True)
    sys.stdin.readline()  # its memory is read meanwhile


if __name__ == "__main__":
    main(*sys.argv[1:])
