"""From the tensors that PEFT or Tinker saved to LoRA weights by target module.

A saved module need not be one of our target modules. Experts may be saved one by one, and one target module may be
saved in parts, such as gate and up. So each saved module is first placed in a target module and checked. Then the
experts are stacked, and the parts are joined.

The tensors of a file that we wrote stay views of that file. Others' are converted one target module at a time.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits.adapters.lora import LoraWeights, lora_scale
from samebits.adapters.peft_format.options import MERGE_REMEDY, Options
from samebits.adapters.spilling import spilled
from samebits.distributed.group import cut
from samebits.errors import InvalidInputError, UnsupportedError
from samebits.layers.linear import TargetModule
from samebits.loading.digests import in_threads, tensor_digest
from samebits.loading.tensor_files import text_name
from samebits.program import Program

_MOST_BYTES_IN_MEMORY = 32 << 20  # The converted tensors of a larger file go to temporary files.

_LORA_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.(?P<kind>lora_[AB])\.weight")
_EMBEDDING_KEY = re.compile(r"base_model\.model\.(.+\.)?embed_tokens\.lora_embedding_[AB]")
# PEFT saves the base weights of the embedding and the LM head beside LoRA on either.
_BASE_KEY = re.compile(r"base_model\.model\.(.+\.base_layer|(.+\.)?(embed_tokens|lm_head))\.weight")
# A vision tower, and the draft layers for speculative decoding.
_OTHER_MODEL_KEY = re.compile(r"base_model\.model\.(model\.)?(language_model\.)?(visual|mtp)\.")
# "all-linear" targets these, and we cannot adapt them. They get no gradient in PEFT, so their lora_B stays zero.
_UNADAPTED = re.compile(r"\.indexer\.|\.o_a_proj$")

_FUSED_EXPERTS = re.compile(r"(?P<experts>.+\.experts)(?P<inner>\.base_layer)?")
_EXPERT_PROJECTION = re.compile(
    r"(?P<experts>.+\.experts)(\.(?P<expert>0|[1-9][0-9]{0,5}))?\.(?P<projection>w[123]|(gate|up|down)_proj)"
)
_TINKER_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SPLIT_QKV = re.compile(r"(?P<layer>.+)\.in_proj_(?P<part>[qkv])")


@dataclass
class _SavedModule:
    """The tensors of one module, under the name that the file gives it."""

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by kind, such as "lora_A"

    def checked(self, kind: str, *shapes: tuple[int, ...]) -> Tensor:
        """Return the tensor of that kind in bf16. It must be finite, and have one of these shapes."""
        if kind not in self.tensors:
            raise InvalidInputError(f"the adapter lacks {self.name}.{kind}")
        tensor = self.tensors[kind]
        if tuple(tensor.shape) not in shapes or not tensor.is_floating_point():
            raise InvalidInputError(
                f"the adapter's {self.name}.{kind} is {tensor.dtype} {list(tensor.shape)}, but this model and r (or"
                f" rank_pattern) need floats {list(shapes[0])}; check that the adapter was made for this base model"
            )
        rounded = tensor.bfloat16()
        if not all(math.isfinite(extreme) for extreme in rounded.aminmax()):
            raise InvalidInputError(f"the adapter's {self.name}.{kind} holds NaN or infinity")
        return rounded


@dataclass(frozen=True)
class _Placement:
    """What a saved module adapts: some or all outputs of one of our target modules."""

    target: TargetModule
    outputs: range
    expert: int | None = None  # if it adapts only this one
    fused_parameter: str | None = None  # the name of the parameter, if it is PEFT's wrapper around all experts


def _is_base(tensor: Tensor, program: Program) -> bool:
    """Say whether a tensor equals one of the base model's matrices."""
    return tensor.dim() == 2 and tensor.numel() > 0 and tensor_digest(tensor) in program.tensor_digests.values()


def _check_modules_to_save(options: Options, keys: Sequence[str]) -> None:
    """Refuse modules that PEFT trained whole. Only those of a vision tower are harmless."""
    skipped_keys = [key for key in keys if _OTHER_MODEL_KEY.match(key)]
    for module in options.modules_to_save:
        if not any(f".{module}." in key for key in skipped_keys):
            raise UnsupportedError(f"the adapter option modules_to_save is not supported for {module}; {MERGE_REMEDY}")


def _check_is_zero(tensors: Mapping[str, Tensor]) -> None:
    """Check that one of the two LoRA weights of a module that we cannot adapt is zero, so that it does nothing."""
    if all(tensor.float().any() for tensor in tensors.values()):
        raise UnsupportedError(
            f"the adapter's {max(tensors)} is not zero, and LoRA on this module is not supported; train with the"
            f" module in exclude_modules, or {MERGE_REMEDY}"
        )


def _saved_modules(tensors: Mapping[str, Tensor], program: Program) -> dict[str, _SavedModule]:
    """Group the text model's LoRA tensors by module. Any other tensor must be unable to change a logprob."""
    modules: dict[str, _SavedModule] = {}
    embedding_tensors = {}
    for key, tensor in tensors.items():
        if _OTHER_MODEL_KEY.match(key):
            continue
        match = _LORA_KEY.fullmatch(key)
        if match:
            saved = modules.setdefault(match["module"], _SavedModule(match["module"]))
            saved.tensors[match["kind"]] = tensor
        elif _EMBEDDING_KEY.fullmatch(key):
            embedding_tensors[key] = tensor
        elif not _BASE_KEY.fullmatch(key):
            raise UnsupportedError(
                f"the adapter's tensor {key} is no LoRA weight of a linear layer of this model; {MERGE_REMEDY}"
            )
        elif not _is_base(tensor, program):
            raise UnsupportedError(
                f"the adapter's tensor {key} differs from the base model's weight; use the base model that the adapter"
                f" was trained on, or {MERGE_REMEDY}"
            )
    if embedding_tensors:
        _check_is_zero(embedding_tensors)
    return modules


def _fused_parameter(saved: _SavedModule, modules: Mapping[str, _SavedModule], options: Options) -> str:
    """Return which of the experts' parameters a saved module adapts.

    PEFT wraps the experts' module once for each adapted parameter, with down_proj's wrapper outside.
    """
    if saved.name.endswith(".base_layer"):
        return "gate_up_proj"
    if f"{saved.name}.base_layer" in modules:
        return "down_proj"
    for parameter in ("down_proj", "gate_up_proj"):
        if options.targets_parameter(f"{saved.name}.{parameter}"):
            return parameter
    raise InvalidInputError(
        f"the adapter has LoRA weights for {saved.name}, but its target_parameters do not say for which parameter;"
        " add gate_up_proj or down_proj to them"
    )


def _placement(
    name: str, saved: _SavedModule, *, modules: Mapping[str, _SavedModule], options: Options, program: Program
) -> _Placement:
    """Find what a saved module adapts. `name` is its name in the text model."""

    def target_named(module: str) -> TargetModule:
        if module not in program.lora_targets:
            raise UnsupportedError(
                f"the adapter's module {saved.name} is no linear layer of this model; check that the adapter was made"
                f" for this base model, or {MERGE_REMEDY}"
            )
        return program.lora_targets[module]

    match = _FUSED_EXPERTS.fullmatch(name)
    if match:
        parameter = _fused_parameter(saved, modules, options)
        target = target_named(f"{match['experts']}.{parameter}")
        experts = saved.name.removesuffix(".base_layer")
        return _Placement(target, range(target.outputs), fused_parameter=f"{experts}.{parameter}")

    match = _EXPERT_PROJECTION.fullmatch(name)
    if match:
        projection = _TINKER_PROJECTIONS.get(match["projection"], match["projection"])
        parameter = "down_proj" if projection == "down_proj" else "gate_up_proj"
        target = target_named(f"{match['experts']}.{parameter}")
        half = target.outputs // 2
        outputs = {"gate_proj": range(half), "up_proj": range(half, target.outputs), "down_proj": range(target.outputs)}
        expert = int(match["expert"]) if match["expert"] else None
        return _Placement(target, outputs[projection], expert=expert)

    match = _SPLIT_QKV.fullmatch(name)
    if match:
        target = target_named(f"{match['layer']}.in_proj_qkv")
        outputs = dict(zip("qkv", target.rows, strict=False))
        return _Placement(target, outputs[match["part"]])

    target = target_named(name)
    return _Placement(target, range(target.outputs))


def _weights(saved: _SavedModule, placement: _Placement, options: Options) -> LoraWeights:
    """Check a saved module's tensors, and give them our shapes."""
    pattern_name = placement.fused_parameter or saved.name
    if options.targets_parameter(f"{saved.name}.weight"):  # as a router's is
        pattern_name = f"{saved.name}.weight"
    rank = options.rank_of(pattern_name)
    experts = placement.target.experts
    inputs = placement.target.inputs
    outputs = len(placement.outputs)

    if placement.fused_parameter:
        # PEFT flattens the experts into the rank: outermost in lora_A, and innermost in lora_B.
        lora_a = saved.checked("lora_A", (experts * rank, inputs)).unflatten(0, (experts, rank))
        experts_last = saved.checked("lora_B", (outputs, rank * experts)).view(outputs, rank, experts)
        lora_b = experts_last.permute(2, 0, 1)
    elif experts and placement.expert is None:
        # Tinker stacks the experts, and keeps only one copy of a matrix that they all share.
        lora_a = saved.checked("lora_A", (experts, rank, inputs), (1, rank, inputs))
        b_shapes = [(experts, outputs, rank)]
        if len(lora_a) > 1:  # at most one of the two is shared
            b_shapes.append((1, outputs, rank))
        lora_b = saved.checked("lora_B", *b_shapes).expand(experts, -1, -1)
        lora_a = lora_a.expand(experts, -1, -1)
    else:
        lora_a = saved.checked("lora_A", (rank, inputs))
        lora_b = saved.checked("lora_B", (outputs, rank))
    return LoraWeights(lora_a, lora_b, alpha=options.alpha_of(pattern_name))


def _stacked(target: TargetModule, by_expert: Mapping[int | None, LoraWeights]) -> LoraWeights:
    """Stack experts that were saved one by one. The key None stands for a module that was saved whole."""
    if by_expert.keys() == {None}:
        return by_expert[None]
    if by_expert.keys() != set(range(target.experts)):
        raise UnsupportedError(
            f"the adapter must have LoRA weights once for each of the experts 0 to {target.experts - 1} of"
            f" {target.name}; check that it was made for this base model, or {MERGE_REMEDY}"
        )
    experts = [by_expert[expert] for expert in range(target.experts)]
    if len({(expert.rank, expert.alpha) for expert in experts}) > 1:
        raise UnsupportedError(f"the experts of the adapter's {target.name} differ in rank or alpha; {MERGE_REMEDY}")
    return LoraWeights(
        lora_a=torch.stack([expert.lora_a for expert in experts]),
        lora_b=torch.stack([expert.lora_b for expert in experts]),
        alpha=experts[0].alpha,
    )


def _joined(target: TargetModule, parts: Mapping[range, LoraWeights], *, rank_stabilised: bool) -> LoraWeights:
    """Join LoRA on separate outputs, such as gate and up, into one module of their total rank and largest scale."""
    if parts.keys() == {range(target.outputs)}:
        return parts[range(target.outputs)]
    if range(target.outputs) in parts:
        raise InvalidInputError(f"the adapter has LoRA weights for {target.name} both whole and in parts")

    def scale_of(part: LoraWeights) -> float:
        return lora_scale(part.rank, part.alpha, rank_stabilised=rank_stabilised)

    in_order = sorted(parts, key=lambda outputs: outputs.start)
    strongest = max((parts[outputs] for outputs in in_order), key=lambda part: abs(scale_of(part)))
    lora_a = torch.cat([parts[outputs].lora_a for outputs in in_order], dim=-2)
    rank = lora_a.shape[-2]

    # lora_b is block-diagonal, and each block makes up for its part's lower scale.
    _, b_shape = target.lora_shapes(rank)
    lora_b = lora_a.new_zeros(b_shape)
    rank_start = 0
    for outputs in in_order:
        part = parts[outputs]
        ratio = scale_of(part) / scale_of(strongest) if scale_of(strongest) else 1.0
        lora_b[..., cut(outputs), rank_start : rank_start + part.rank] = part.lora_b.float() * ratio
        rank_start += part.rank

    # Alpha grows with the rank, so that the scale stays the strongest part's.
    rank_growth = rank / strongest.rank
    alpha_growth = math.sqrt(rank_growth) if rank_stabilised else rank_growth
    return LoraWeights(lora_a, lora_b, alpha=strongest.alpha * alpha_growth)


def _text_model_name(saved: _SavedModule, program: Program) -> str:
    """Return the saved module's name in the text model."""
    config = program.checkpoint.config
    name = program.model.tensor_name(text_name(f"{saved.name}.weight")).removesuffix(".weight")
    # These are Tinker's names for the LM head. PEFT calls LoRA on the embedding itself lora_embedding_A and _B.
    is_tied_head = name == "model.embed_tokens" and config.tie_word_embeddings
    if is_tied_head or name in ("model.unembed_tokens", "unembed_tokens"):
        return program.model.lm_head.name
    return name


def _in_a_file(weights: LoraWeights) -> LoraWeights:
    lora_a, lora_b = spilled({"lora_a": weights.lora_a, "lora_b": weights.lora_b}).values()
    assert isinstance(lora_a, Tensor) and isinstance(lora_b, Tensor)
    return LoraWeights(lora_a, lora_b, weights.alpha)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def read_weights(tensors: Mapping[str, Tensor], options: Options, program: Program) -> dict[str, LoraWeights]:
    """Return the bf16 LoRA weights of each target module, in the model's order."""
    _check_modules_to_save(options, list(tensors))
    modules = _saved_modules(tensors, program)

    # The saved modules' names: by target module, then by its outputs, and then by expert.
    found: dict[str, dict[range, dict[int | None, str]]] = defaultdict(lambda: defaultdict(dict))
    placements = {}
    for saved in modules.values():
        name = _text_model_name(saved, program)
        if _UNADAPTED.search(name):
            _check_is_zero({f"{saved.name}.{kind}": tensor for kind, tensor in saved.tensors.items()})
            continue
        placement = _placement(name, saved, modules=modules, options=options, program=program)
        by_expert = found[placement.target.name][placement.outputs]
        if placement.expert in by_expert:
            raise InvalidInputError(
                f"the adapter has LoRA weights for {placement.target.name} twice, once as {saved.name}"
            )
        by_expert[placement.expert] = saved.name
        placements[saved.name] = placement
    if not found:
        raise InvalidInputError("the adapter has no LoRA weights that can change the logprob of a text")

    is_large = sum(tensor.nbytes for tensor in tensors.values()) > _MOST_BYTES_IN_MEMORY
    file_storages = {_storage(tensor) for tensor in tensors.values()}

    def weights_of(target_name: str) -> LoraWeights:
        target = program.lora_targets[target_name]
        parts = {}
        for outputs, names in found[target_name].items():
            by_expert = {expert: _weights(modules[name], placements[name], options) for expert, name in names.items()}
            parts[outputs] = _stacked(target, by_expert)
        weights = _joined(target, parts, rank_stabilised=options.rank_stabilised)
        is_copy = not file_storages.issuperset([_storage(weights.lora_a), _storage(weights.lora_b)])
        return _in_a_file(weights) if is_copy and is_large else weights

    return in_threads(weights_of, [name for name in program.lora_targets if name in found])
