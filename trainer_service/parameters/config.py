"""A session's config: which weights it trains, at what LoRA rank and scale."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from samebits.adapters.adapter import Adapter
from samebits.adapters.full_weights import check_components
from samebits.adapters.lora import lora_scale
from samebits.errors import InvalidInputError
from samebits.layers.linear import is_router
from samebits.models.components import ALL
from samebits.program import Program
from trainer_service.objectives.validation import Validated

# The parts of a model. A loss reaches whole parts, and the optimizer steps only the parts that were reached.
# Checkpoints store each part's step count under these names. The two heads' are also their target modules' names.
TRUNK = "trunk"
EXPERTS = "experts"
LM_HEAD = "lm_head"
VALUE_HEAD = "value_head"

DEFAULT_ALPHA = 32.0
_MAX_ALPHA = 1e30

# What an entry of `target_modules` selects besides the modules of its own name.
_SYNONYMS = {"attn": ("self_attn", "linear_attn"), "gate_proj": ("gate_up_proj",), "up_proj": ("gate_up_proj",)}


class _LoraNumbers(Validated):
    rank: Annotated[int, Field(ge=1, description="at least 1")]
    alpha: Annotated[float, Field(gt=0, lt=_MAX_ALPHA, description="positive and finite")]
    seed: Annotated[int, Field(ge=0, lt=2**64, description="at least 0 and fit 64 bits")]


class _ModuleNumbers(Validated):
    rank: Annotated[int, Field(ge=1, description="at least 1")]
    alpha: Annotated[float, Field(gt=-_MAX_ALPHA, lt=_MAX_ALPHA, description="finite")]


@dataclass(frozen=True)
class SessionConfig:
    """What a session trains. It is fixed for the session's life, and each checkpoint stores it.

    Where a method takes `available`, that has the whole names of all the target modules that the model has.
    """

    rank: int
    alpha: float
    target_modules: Sequence[str]  # each is some whole parts of a module's name; empty selects all but the routers
    seed: int
    value_head: bool
    frozen_module_patterns: Sequence[str]  # a target module whose name contains one of these is not trained
    token_mean: bool  # whether a step divides the gradient by the token count
    rank_stabilised: bool  # rsLoRA: the scale is alpha / sqrt(rank)
    components: Sequence[str] = ()  # to train whole, in place of LoRA
    # The target modules, by their whole names, that have a rank or an alpha of their own.
    module_ranks: Mapping[str, int] = field(default_factory=dict)
    module_alphas: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def from_manifest(stored: Mapping[str, Any]) -> "SessionConfig":
        """Read what `to_manifest` wrote, in this release or an earlier one."""
        return SessionConfig(
            rank=stored["rank"],
            alpha=stored["alpha"],
            target_modules=stored["target_modules"],
            seed=stored["seed"],
            value_head=stored["value_head"],
            frozen_module_patterns=stored["frozen_module_patterns"],
            token_mean=stored["token_mean"],
            rank_stabilised=stored["rank_stabilised"],
            components=stored.get("components", ()),
            module_ranks=stored.get("module_ranks", {}),
            module_alphas=stored.get("module_alphas", {}),
        )

    def to_manifest(self) -> dict[str, object]:
        """Return the config as JSON values. The keys are a stored format, whatever the fields are called."""
        stored: dict[str, object] = {
            "rank": self.rank,
            "alpha": self.alpha,
            "target_modules": list(self.target_modules),
            "seed": self.seed,
            "value_head": self.value_head,
            "frozen_module_patterns": list(self.frozen_module_patterns),
            "token_mean": self.token_mean,
            "rank_stabilised": self.rank_stabilised,
            "components": list(self.components),
        }
        # Version 1 has neither key, and the release that reads only version 1 refuses keys that it does not know.
        if self.module_ranks:
            stored["module_ranks"] = dict(self.module_ranks)
        if self.module_alphas:
            stored["module_alphas"] = dict(self.module_alphas)
        return stored

    @property
    def manifest_version(self) -> int:
        """The oldest version of a checkpoint's manifest that can hold this config."""
        adapts_routers = any(_names_a_router(target) for target in self.target_modules)
        is_newer_full_session = ALL in self.components or (self.components and self.value_head)
        if self.module_ranks or self.module_alphas or adapts_routers or is_newer_full_session:
            return 2
        return 1

    def starting_from(self, adapter: Adapter) -> "SessionConfig":
        """Return this config with the adapter's ranks, scales and target modules."""
        return replace(
            self,
            rank=adapter.rank,
            alpha=adapter.alpha,
            rank_stabilised=adapter.rank_stabilised,
            target_modules=list(adapter.lora_weights),
            module_ranks={module: rank for module, rank in adapter.ranks.items() if rank != adapter.rank},
            module_alphas=dict(adapter.module_alphas),
        )

    def weight_settings(self, available: Collection[str]) -> dict[str, object]:
        """Return what two sessions must share for one to load the other's weights, by its name in an error."""
        modules = self.lora_targets(available)
        ranks = {module: self.rank_of(module) for module in modules}
        scales = {module: self.scale_of(module) for module in modules}
        return {
            "components": list(self.components),
            "rank": self.rank,
            "scale": self.scale,
            "target modules": modules,
            "module ranks": ranks,
            "module scales": scales,
        }

    @property
    def scale(self) -> float:
        """The multiplier of the LoRA term, for the modules that have no rank or alpha of their own."""
        return self._scale(self.rank, self.alpha)

    @property
    def largest_rank(self) -> int:
        return max([self.rank, *self.module_ranks.values()])

    def rank_of(self, module: str) -> int:
        return self.module_ranks.get(module, self.rank)

    def scale_of(self, module: str) -> float:
        return self._scale(self.rank_of(module), self.module_alphas.get(module, self.alpha))

    def _scale(self, rank: int, alpha: float) -> float:
        # A full-parameter session has the rank 0.
        return lora_scale(rank or 1, alpha, rank_stabilised=self.rank_stabilised)

    def lora_targets(self, available: Collection[str]) -> list[str]:
        """Return the target modules that have LoRA weights in this session, frozen or not."""
        modules = [module for module in available if self._adapts(module)]
        if self.value_head:
            modules.append(VALUE_HEAD)
        return modules

    def _adapts(self, module: str) -> bool:
        if not self.target_modules:
            return not is_router(module)
        return any(_selects(target, module) for target in self.target_modules)

    def trainable(self, available: Collection[str]) -> dict[str, list[str]]:
        """Return the target modules that are not frozen, by their part of the model."""
        by_part: dict[str, list[str]] = {}
        for module in self.lora_targets(available):
            if not any(pattern in module for pattern in self.frozen_module_patterns):
                by_part.setdefault(part_of(module), []).append(module)
        return by_part

    def check(self, program: Program) -> None:
        """Raise an `InvalidInputError` unless this model can be trained so."""
        if self.components:
            self._refuse_lora_settings()
            check_components(self.components, program)
            return
        available = program.lora_targets
        _LoraNumbers.checked({"rank": self.rank, "alpha": self.alpha, "seed": self.seed})
        self._check_target_modules(available)
        self._check_per_module_settings(available)
        self._check_frozen_patterns(available)

    def _refuse_lora_settings(self) -> None:
        lora_settings = {
            "alpha": self.alpha != DEFAULT_ALPHA,
            "rank": self.rank,
            "rank_stabilised": self.rank_stabilised,
            "target_modules": self.target_modules,
            "frozen_module_patterns": self.frozen_module_patterns,
            "module_ranks": self.module_ranks,
            "module_alphas": self.module_alphas,
        }
        for name, is_set in lora_settings.items():
            if is_set:
                raise InvalidInputError(f"{name} is for LoRA, but this session names components to train whole")

    def _check_target_modules(self, available: Collection[str]) -> None:
        for target in self.target_modules:
            if not any(_selects(target, module) for module in available):
                raise InvalidInputError(
                    f"target_modules: '{target}' matches no target module; they end in {_endings(available)}"
                )

    def _check_per_module_settings(self, available: Collection[str]) -> None:
        adapted = set(self.lora_targets(available)) - {VALUE_HEAD}
        for name, modules in {"module_ranks": self.module_ranks, "module_alphas": self.module_alphas}.items():
            for module in modules:
                if module not in adapted:
                    raise InvalidInputError(f"{name}: '{module}' is not the whole name of one of the target modules")
                alpha = self.module_alphas.get(module, self.alpha)
                try:
                    _ModuleNumbers.checked({"rank": self.rank_of(module), "alpha": alpha})
                except InvalidInputError as error:
                    raise InvalidInputError(f"{module}: {error}") from None

    def _check_frozen_patterns(self, available: Collection[str]) -> None:
        modules = self.lora_targets(available)
        for pattern in self.frozen_module_patterns:
            if not any(pattern in module for module in modules):
                raise InvalidInputError(
                    f"frozen_module_patterns: '{pattern}' matches no target module; they end in {_endings(modules)}"
                )
        if not self.trainable(available):
            raise InvalidInputError("frozen_module_patterns leave nothing to train")


def part_of(module: str) -> str:
    """Return the part of the model that a module belongs to."""
    if module in (LM_HEAD, VALUE_HEAD):
        return module
    return EXPERTS if ".experts." in module else TRUNK


def _last_name(module: str) -> str:
    return module.rpartition(".")[2]


def _names_a_router(target: str) -> bool:
    return _last_name(target) == "gate"


def _selects(target: str, module: str) -> bool:
    """Tell whether the target is some whole parts of the module's name. A wide one, such as "mlp", skips routers."""
    if is_router(module) and not _names_a_router(target):
        return False
    names = (target, *_SYNONYMS.get(target, ()))
    return any(f".{name}." in f".{module}." for name in names)


def _endings(modules: Collection[str]) -> str:
    """List the distinct last parts of the modules' names, for an error."""
    return ", ".join(dict.fromkeys(_last_name(module) for module in modules))
