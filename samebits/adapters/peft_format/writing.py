"""From LoRA weights by target module to the tensors and config that PEFT loads whole."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.adapters.lora import KINDS, LoraWeights
from samebits.layers.linear import is_router
from samebits.loading.safetensors_parts import TensorSpec
from samebits.models import FAMILIES
from samebits.runtime.hub import read_json

# In these families, PEFT before 0.22 takes any target module with an MLP's name to mean the routed experts. It then
# leaves the MLP out, and doubles the experts' rank.
_FAMILIES_THAT_PEFT_CONVERTS = ("qwen3_moe", "glm_moe_dsa")
_MLP_ENDINGS = (".gate_proj", ".up_proj", ".down_proj")


@dataclass(frozen=True)
class BaseClass:
    """What an export must know of the transformers class that the base model's config names."""

    nests_text_model: bool = False  # under `model.language_model`, beside a vision tower
    converted_by_peft: bool = False  # whether it is one of the `_FAMILIES_THAT_PEFT_CONVERTS`
    quantised: bool = False

    @staticmethod
    def of(folder: Path) -> "BaseClass":
        """Read it from a checkpoint's folder."""
        config = read_json(folder / "config.json")
        model_type = config["model_type"]
        architectures = config.get("architectures") or [FAMILIES[model_type].architectures[model_type]]
        return BaseClass(
            nests_text_model=architectures[0].endswith("ForConditionalGeneration"),
            converted_by_peft=model_type in _FAMILIES_THAT_PEFT_CONVERTS,
            quantised=bool(config.get("quantization_config")),
        )


def _wrapper(module: str, adapted: Collection[str]) -> str:
    """Return the name under which PEFT saves LoRA on one of the experts' parameters.

    It wraps the experts' module once for each adapted parameter, with down_proj's wrapper outside.
    """
    experts, _, parameter = module.rpartition(".")
    if parameter == "gate_up_proj" and f"{experts}.down_proj" in adapted:
        return f"{experts}.base_layer"
    return experts


def peft_specs(weights: Mapping[str, LoraWeights], base: BaseClass) -> dict[str, TensorSpec]:
    """Describe the tensors of adapter_model.safetensors, by our keys "MODULE.lora_A" and "MODULE.lora_B"."""
    specs = {}
    for module, own in weights.items():
        name = module
        shapes = [list(own.lora_a.shape), list(own.lora_b.shape)]
        if own.is_for_experts:
            name = _wrapper(module, weights)
            experts, rank, inputs = own.lora_a.shape
            outputs = own.lora_b.shape[1]
            shapes = [[experts * rank, inputs], [outputs, rank * experts]]
        if base.nests_text_model and name.startswith("model."):
            name = f"model.language_model.{name.removeprefix('model.')}"
        for kind, shape in zip(KINDS, shapes, strict=True):
            specs[f"{module}.{kind}"] = TensorSpec(f"base_model.model.{name}.{kind}.weight", torch.bfloat16, shape)
    return specs


def in_peft_order(key: str, tensor: Tensor) -> Tensor:
    """Return a tensor's values, contiguous and in the file's order. Only lora_b of experts has another: experts last.

    torch copies a transposed matrix in tiles. That takes a fraction of the work of a 3-D permutation.
    """
    if key.endswith(".lora_B") and tensor.dim() == 3:
        return tensor.flatten(1).T.contiguous()
    return tensor.contiguous()


def peft_targets(weights: Mapping[str, LoraWeights], base: BaseClass, *, rank: int, alpha: float) -> dict[str, Any]:
    """Return the options that name the target modules, and those of them whose rank or alpha is not the adapter's."""
    has_experts = any(own.is_for_experts for own in weights.values())
    # PEFT adds LoRA on a parameter to the stored values, which is wrong for quantised ones. So MLPs are named as
    # parameters of a quantised model only beside experts, which PEFT cannot run until the model is dequantised.
    mlps_as_parameters = base.converted_by_peft and (has_experts or not base.quantised)

    modules = []
    parameters = []
    rank_pattern = {}
    alpha_pattern = {}
    for module, own in sorted(weights.items()):
        # PEFT matches the end of a name, so on the text model's own class it warns of missing tensors, and can be
        # given a key_mapping. With whole names it would leave the modules out in silence.
        target = module.removeprefix("model.") if base.nests_text_model else module
        if own.is_for_experts:
            parameters.append(target)
        elif is_router(module) or (mlps_as_parameters and module.endswith(_MLP_ENDINGS)):
            target = f"{target}.weight"
            parameters.append(target)
        else:
            modules.append(target)
        if own.rank != rank:
            rank_pattern[target] = own.rank
        if own.alpha != alpha:
            alpha_pattern[target] = own.alpha

    options: dict[str, Any] = {"target_modules": modules, "target_parameters": parameters or None}
    if rank_pattern or alpha_pattern:
        options |= {"rank_pattern": rank_pattern, "alpha_pattern": alpha_pattern}
    return options
