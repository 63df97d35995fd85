"""The digest that a session's export would have, found without bringing the weights to one rank."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from samebits.adapters.adapter import adapter_digest
from samebits.adapters.full_weights import full_weights_digest
from samebits.distributed.group import sizes
from samebits.kernels.quantised import mapped
from samebits.loading.digests import matrix_digest
from samebits.program import Program
from trainer_service.parallel.groups import Groups
from trainer_service.parameters.config import VALUE_HEAD, SessionConfig
from trainer_service.parameters.masters import Masters, is_per_expert, lora_keys


def own_digests(masters: Masters, program: Program, groups: Groups, tick: Callable[[], None]) -> dict[str, Tensor]:
    """Return the digests, as uint8, of this rank's share of its stage's rounded weights. Every rank calls this."""
    routing = program.model.routing
    digests = {}
    for index, (key, matrix) in enumerate(masters.rounded.items()):
        if routing and is_per_expert(key):
            counts = sizes(routing.experts, groups.experts.size)
            matrix = mapped(partial(groups.experts.gather, counts=counts), matrix)
        if index % groups.stage.size == groups.stage.rank:
            digests[key] = torch.tensor(list(bytes.fromhex(matrix_digest(matrix))), dtype=torch.uint8)
        tick()
    return digests


def export_digest(config: SessionConfig, program: Program, digests: Mapping[str, Tensor]) -> str:
    """Put all ranks' `own_digests` together."""
    by_key = {key: digest.numpy().tobytes().hex() for key, digest in digests.items()}
    if config.components:
        return full_weights_digest(by_key)
    modules = [module for module in config.lora_targets(program.lora_targets) if module != VALUE_HEAD]
    scales = {module: config.scale_of(module) for module in modules}
    return adapter_digest(scales, {module: [by_key[key] for key in lora_keys(module)] for module in modules})
