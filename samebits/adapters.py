"""LoRA adapters: PEFT's files, the digest that names an adapter, and the factors that kernels read."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits import full_weights
from samebits.adapter_file import packed, unpacked
from samebits.checkpoint import in_threads, json_digest, tensor_digest
from samebits.errors import InvalidInputError, UnsupportedError
from samebits.full_weights import FullWeights
from samebits.hub import parse_json, read_bytes
from samebits.kernels.records import RANK_STEP, Factors
from samebits.layers import Site
from samebits.models.base import LanguageModel
from samebits.parallel.group import cut
from samebits.program import Program
from samebits.tensor_files import text_name
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE

KINDS = ("lora_A", "lora_B")
Block = tuple[Any, slice, slice]
_KEY = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.weight")
# PEFT options that change the arithmetic. Each must be unset.
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "fan_in_fan_out", "rank_pattern", "alpha_pattern", "modules_to_save", "use_qalora"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
    "use_bdlora",
)


@dataclass(frozen=True)
class Adapter:
    """bf16 factors (a, b) by site name, on the host."""

    rank: int
    alpha: float
    factors: Mapping[str, tuple[Tensor, Tensor]]
    rank_stabilised: bool = False

    @property
    def scale(self) -> float:
        return lora_scale(self.rank, self.alpha, self.rank_stabilised)

    @cached_property
    def digest(self) -> str:
        """Names the arithmetic, not the file: tensor order, stored precision and other settings do not change it."""
        return json_digest(
            [self.scale, in_threads(lambda site: list(map(tensor_digest, self.factors[site])), self.factors)]
        )

    def config(self, base_model: str) -> str:
        """The text of adapter_config.json."""
        return json.dumps(
            {
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
                "base_model_name_or_path": base_model,
                "r": self.rank,
                "lora_alpha": self.alpha,
                "use_rslora": self.rank_stabilised,
                "lora_dropout": 0.0,
                "target_modules": sorted(site for site, (a, _) in self.factors.items() if a.dim() == 2),
                "target_parameters": sorted(site for site, (a, _) in self.factors.items() if a.dim() == 3) or None,
            },
            indent=2,
        )

    def to_bytes(self, base_model: str) -> bytes:
        tensors = {}
        for site, (a, b) in self.factors.items():
            pair = (a, b) if a.dim() == 2 else (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))
            for kind, x in zip(KINDS, pair, strict=True):
                tensors[f"base_model.model.{_peft_module(site, self.factors)}.{kind}.weight"] = x.contiguous()
        return packed(tensors, self.config(base_model))

    def products(self, model: LanguageModel, device: torch.device) -> dict[str, Factors]:
        """The factors of each product that has an adapted site, of the sites and rows that this rank holds."""
        adapted = {name: site for name, site in model.sites.items() if name in self.factors}
        products = blank_products(adapted, self.rank, self.scale, device)
        for site, a_block, b_block in blocks(adapted, self.rank):
            a, b = self.factors[site.name]
            own = (
                b
                if sum(map(len, site.rows)) == site.outputs
                else torch.cat([b[..., cut(run), :] for run in site.rows], -2)
            )
            held = cut(site.held) if site.experts else slice(None)
            products[site.product].a[a_block], products[site.product].b[b_block] = a[held], own[held]
        for layer in model.products:
            products |= layer.routed(products[layer.name]) if layer.name in products else {}
        return products

    def message(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors and settings, for other ranks."""
        tensors = {
            f"{site}.{kind}": x for site, pair in self.factors.items() for kind, x in zip(KINDS, pair, strict=True)
        }
        return tensors, {"rank": self.rank, "alpha": self.alpha, "rank_stabilised": self.rank_stabilised}

    @staticmethod
    def from_message(tensors: Mapping[str, Tensor], rank: int, alpha: float, rank_stabilised: bool) -> "Adapter":
        sites = [key.removesuffix(".lora_A") for key in tensors if key.endswith(".lora_A")]
        pairs = {site: (tensors[f"{site}.lora_A"], tensors[f"{site}.lora_B"]) for site in sites}
        return Adapter(rank, alpha, pairs, rank_stabilised)


Version = Adapter | FullWeights  # what an adapter's digest can name


def from_message(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], program: Program) -> Version:
    if "components" in settings:
        return FullWeights.from_message(tensors, settings["components"], program)
    return Adapter.from_message(tensors, **settings)


def _peft_module(site: str, adapted: Collection[str]) -> str:
    """PEFT wraps the experts' module once for each adapted parameter, with the later one outside."""
    module, _, parameter = site.rpartition(".")
    if not module.endswith(".experts"):
        return site
    return f"{module}.base_layer" if parameter == "gate_up_proj" and f"{module}.down_proj" in adapted else module


def _sites_by_module(config: Mapping[str, Any], program: Program) -> dict[str, str]:
    targets = config.get("target_parameters") or ()
    if not isinstance(targets, list | tuple) or not all(isinstance(target, str) for target in targets):
        raise InvalidInputError(f"the adapter's target_parameters must be a list of names, not {targets!r}")
    endings = tuple(f".{text_name(target)}" for target in targets)
    sites = {name for name, site in program.sites.items() if not site.experts or f".{name}".endswith(endings)}
    return {_peft_module(site, sites): site for site in sites}


def lora_scale(rank: int, alpha: float, rank_stabilised: bool) -> float:
    return float(np.float32(alpha / (math.sqrt(rank) if rank_stabilised else rank)))


def padded_rank(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP


def blocks(sites: Mapping[str, Site], rank: int) -> Iterator[tuple[Site, Block, Block]]:
    """Where each site's a and b lie in its product's factors: a is stacked, and b is block-diagonal.

    Each block starts at a multiple of 16, so the zeros around it move no bit under any accumulator.
    """
    used: dict[str, int] = defaultdict(int)
    for site in sites.values():
        ranks = slice(used[site.product], used[site.product] + rank)
        used[site.product] += padded_rank(rank)
        yield site, (..., ranks, slice(None)), (..., slice(site.offset, site.offset + sum(map(len, site.rows))), ranks)


def blank_products(sites: Mapping[str, Site], rank: int, scale: float, device: torch.device) -> dict[str, Factors]:
    """Zero factors, with room for the `blocks` of these sites."""
    widths = {site.product: (site, padded_rank(block[1].stop)) for site, block, _ in blocks(sites, rank)}

    def zeros(site: Site, *shape: int) -> Tensor:
        return torch.zeros(*[len(site.held)] * bool(site.experts), *shape, dtype=torch.bfloat16, device=device)

    return {
        name: Factors(zeros(site, width, site.inputs), zeros(site, site.product_outputs, width), scale)
        for name, (site, width) in widths.items()
    }


def _settings(config: Mapping[str, Any]) -> tuple[int, float, bool]:
    if config.get("peft_type", "LORA") != "LORA":
        raise UnsupportedError(f"the adapter's peft_type is '{config['peft_type']}'; only LORA is supported")
    for option in _UNSUPPORTED:
        if config.get(option):
            raise UnsupportedError(f"the adapter option {option} is not supported")
    if config.get("bias", "none") != "none":
        raise UnsupportedError("the adapter option bias is not supported")
    if re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights")).lower()):
        raise UnsupportedError(f"init_lora_weights '{config['init_lora_weights']}' changes the base weights")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if type(rank) is not int or not 0 < rank < 2**31:
        raise InvalidInputError(f"the adapter's r must be a positive integer, not {rank!r}")
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
        raise InvalidInputError(f"the adapter's lora_alpha must be a finite number, not {alpha!r}")
    return rank, float(alpha), bool(config.get("use_rslora"))


def parse(weights: bytes | Path, config: str | bytes | None, program: Program) -> Version:
    """Check a PEFT adapter against the model. Without `config`, the weights must be from `Adapter.to_bytes`."""
    tensors, inside = unpacked(weights)
    settings = parse_json(config or inside, CONFIG_FILE)
    if settings.get("peft_type") == full_weights.KIND:
        return full_weights.parse(tensors, settings, program)
    (rank, alpha, stabilised), sites = _settings(settings), _sites_by_module(settings, program)

    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(text_name(key))) or match[1] not in sites:
            if text_name(key) != "base_model.model.model.embed_tokens.weight" or not _is_base(tensor, program):
                raise UnsupportedError(f"the adapter's tensor {key} is no LoRA factor of a linear layer of this model")
        elif match[2] != "base_layer":
            found[sites[match[1]]][match[2]] = tensor
        elif not _is_base(tensor, program):  # PEFT saves the head's base weight beside a head adapter
            raise UnsupportedError(f"the adapter's tensor {key} differs from the base model's weight")
    if not found:
        raise InvalidInputError("the adapter has no LoRA factors")
    factors = {}
    for name, site in ((name, site) for name, site in program.sites.items() if name in found):
        width = rank * (site.experts or 1)
        a = _checked(found[name], name, "lora_A", (width, site.inputs))
        b = _checked(found[name], name, "lora_B", (site.outputs, width))
        factors[name] = (
            (a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous())
            if site.experts
            else (a, b)
        )
    return Adapter(rank, alpha, factors, stabilised)


def _is_base(tensor: Tensor, program: Program) -> bool:
    return tensor.dim() == 2 and tensor.numel() > 0 and tensor_digest(tensor) in program.tensor_digests.values()


def _checked(tensors: Mapping[str, Tensor], site: str, kind: str, shape: tuple[int, int]) -> Tensor:
    if kind not in tensors:
        raise InvalidInputError(f"the adapter lacks {site}.{kind}")
    if tuple(tensors[kind].shape) != shape or not tensors[kind].is_floating_point():
        found = f"{tensors[kind].dtype} {list(tensors[kind].shape)}"
        raise InvalidInputError(
            f"the adapter's {site}.{kind} is {found}, but this model and r need floats {list(shape)}"
        )
    factor = tensors[kind].bfloat16()
    if not all(math.isfinite(end) for end in factor.aminmax()):
        raise InvalidInputError(f"the adapter's {site}.{kind} holds NaN or infinity")
    return factor


def read(path: Path, program: Program) -> Version:
    """A PEFT folder, or one file from `Adapter.to_bytes`."""
    if path.is_file():
        return parse(path, None, program)
    return parse(read_bytes(path / WEIGHTS_FILE), read_bytes(path / CONFIG_FILE), program)
