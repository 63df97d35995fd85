"""The state that a session starts from, or loads: fresh weights, an adapter's, or a checkpoint's."""

import secrets
from dataclasses import replace

from samebits.adapters.full_weights import FullWeights
from samebits.errors import InvalidInputError, PreconditionError, UnsupportedError
from samebits.program import Program
from trainer_service.parameters.config import SessionConfig
from trainer_service.parameters.masters import trainable_keys
from trainer_service.sessions.checkpoints import State
from trainer_service.sessions.records import NewSession, SessionSettings
from trainer_service.sessions.tenants import Tenant

_SEED_BITS = 53  # A larger seed would not survive a JSON reader that has only doubles.


def for_new_session(request: NewSession, tenant: Tenant, program: Program) -> State:
    """Check a request for a session, and read what it starts from."""
    state = _requested_state(request, tenant, program)
    if request.summed:
        return replace(state, config=replace(state.config, token_mean=False))
    return state


def _requested_state(request: NewSession, tenant: Tenant, program: Program) -> State:
    if request.checkpoint_path is not None:
        return from_checkpoint(request.checkpoint_path, tenant, with_optimizer=request.with_optimizer)
    if request.with_optimizer:
        raise InvalidInputError("with_optimizer needs a checkpoint_path")
    config = _config_of(request.settings)
    state = _from_adapter(request.adapter_digest, config, tenant) if request.adapter_digest else State(config)
    state.config.check(program)
    return state


def from_checkpoint(path: str, tenant: Tenant, *, with_optimizer: bool) -> State:
    """Start from a training checkpoint: from all of it, or from only its masters, at step 0."""
    return State(tenant.checkpoints.config_of(path), checkpoint_path=path, with_optimizer=with_optimizer)


def check_loadable(
    path: str, *, stored: SessionConfig, session: SessionConfig, program: Program, with_optimizer: bool
) -> None:
    """Refuse to load a checkpoint into a session in which its tensors would mean something else."""

    def settings_of(config: SessionConfig) -> dict[str, object]:
        settings = config.weight_settings(program.lora_targets)
        if with_optimizer:  # Only trainable weights have moments.
            settings["trainable target modules"] = trainable_keys(config, program)
        return settings

    stored_settings = settings_of(stored)
    for name, value in settings_of(session).items():
        if value != stored_settings[name]:
            raise PreconditionError(f"{path} and this session differ in {name}; create a session from it instead")


def _config_of(settings: SessionSettings) -> SessionConfig:
    if settings.dropout != 0:
        raise UnsupportedError(
            f"dropout must be 0, not {settings.dropout}: it would make the trainer's logprobs differ from the sampler's"
        )
    return SessionConfig(
        rank=settings.rank,
        alpha=settings.alpha,
        target_modules=list(settings.target_modules),
        seed=secrets.randbits(_SEED_BITS) if settings.seed is None else settings.seed,
        value_head=settings.value_head,
        frozen_module_patterns=list(settings.frozen_module_patterns),
        token_mean=settings.token_mean,
        rank_stabilised=settings.rank_stabilised,
        components=sorted(set(settings.components)),
    )


def _from_adapter(digest: str, config: SessionConfig, tenant: Tenant) -> State:
    adapter = tenant.adapters.get(digest)
    if isinstance(adapter, FullWeights):
        if not config.components:
            raise InvalidInputError(f"{digest} names full weights, but this session is of the other kind")
        return State(config=replace(config, components=adapter.components), tensors=adapter.matrices)
    if config.components:
        raise InvalidInputError(f"{digest} names a LoRA adapter, but this session is of the other kind")
    return State(config=config.starting_from(adapter), tensors=adapter.tensors)
