"""The trainer service's client, where an RL loop begins."""

import logging
import math
import uuid
from collections.abc import Mapping, Sequence

import grpc

from samebits_client.channel import Tls
from samebits_client.connection import Connection
from samebits_client.errors import ServiceError, run_retriably
from samebits_client.futures import threaded
from samebits_client.sampling import SamplingClient
from samebits_client.training import TrainingClient
from samebits_client.v1 import trainer_pb2 as pb
from samebits_client.v1 import trainer_pb2_grpc

_LOSS_REDUCTIONS = {"token_mean": pb.LOSS_REDUCTION_TOKEN_MEAN, "sum": pb.LOSS_REDUCTION_SUM}

_log = logging.getLogger(__name__)


class ServiceClient(Connection):
    """A connection to a trainer. It creates sessions and sampling clients, and manages checkpoints.

    A trainer serves one base model. A session is one set of trainable weights on it, with its own optimizer.

    Args:
        address: The trainer's `host:port`.
        retry_seconds: For how long a call is tried again while the trainer is unavailable.
        token: The bearer token. By default it is read from `SAMEBITS_CLIENT_TOKEN`.
        tls: The TLS files. By default they come from `Tls.from_environment`.
        timeout: Each call's deadline, in seconds. A call that expires may have been applied, so do not make it again:
            use `ServiceError.retry`.
    """

    def __init__(
        self,
        address: str = "localhost:50051",
        retry_seconds: float = 30.0,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(address, retry_seconds, token=token, tls=tls, timeout=timeout)
        self._stub = trainer_pb2_grpc.TrainerServiceStub(self.channel)

    def create_lora_training_client(
        self,
        base_model: str | None = None,
        rank: int = 32,
        seed: int | None = None,
        train_mlp: bool = True,  # noqa: FBT001, FBT002
        train_attn: bool = True,  # noqa: FBT001, FBT002
        train_unembed: bool = True,  # noqa: FBT001, FBT002
        *,
        alpha: float = 32.0,
        target_modules: Sequence[str] | None = None,
        dropout: float = 0.0,
        value_head: bool = False,
        frozen_module_patterns: Sequence[str] = (),
        loss_reduction: str = "token_mean",
        adapter_digest: str | None = None,
        name: str = "",
        user_metadata: Mapping[str, str] | None = None,
        idle_seconds: float | None = None,
    ) -> TrainingClient:
        """Start a session that trains a LoRA adapter. A fresh adapter leaves the base model's outputs as they are.

        Args:
            base_model: If given, the name that the trainer's model must have.
            rank: The LoRA rank.
            seed: Seeds `lora_a`; `lora_b` starts at 0. The same seed gives the same weights on any number of GPUs.
                By default it is random.
            train_mlp: Adapts the MLPs and the experts.
            train_attn: Adapts the attention and Gated DeltaNet layers.
            train_unembed: Adapts the LM head.
            alpha: The LoRA term is scaled by `alpha / rank`.
            target_modules: The modules to adapt, in place of the three `train_` flags. Each is whole parts of a
                module's name, such as `"q_proj"`, `"mlp"` or `"lm_head"`.
            dropout: Must be 0, since the sampler would not drop the same units.
            value_head: Adds a scalar value head, which makes the session a critic.
            frozen_module_patterns: Modules whose names contain one of these are not trained.
            loss_reduction: `"token_mean"` divides a step's gradient by the number of tokens that counted in it.
                `"sum"` leaves it undivided, as Tinker does.
            adapter_digest: Starts from this uploaded or published adapter, and takes its rank, scale and target
                modules.
            name: Tells the session from others in `list_sessions` and `list_checkpoints`. It need not be unique.
            user_metadata: Any texts to keep with the session, such as an experiment's id.
            idle_seconds: Closes the session once it has not been used for so long, so that a crashed script leaves
                nothing open. Its unsaved steps then go to its checkpoint `expired`, which is kept for 7 days.

        Returns:
            The session's client.

        Raises:
            ValueError: If the trainer serves another model, no module is targeted, or `loss_reduction` is unknown.
            ServiceError: `INVALID_ARGUMENT` for a bad setting, `NOT_FOUND` for an unknown adapter, and
                `RESOURCE_EXHAUSTED` past the trainer's limit on sessions or on the rank.
        """
        self._check_base_model(base_model)
        if target_modules is None:
            is_trained = {"attn": train_attn, "mlp": train_mlp, "lm_head": train_unembed}
            target_modules = [name for name, trained in is_trained.items() if trained]
        if not target_modules:
            raise ValueError("a session needs at least one target module")
        config = pb.SessionConfig(
            rank=rank,
            alpha=alpha,
            target_modules=_as_names(target_modules),
            seed=seed,
            value_head=value_head,
            frozen_module_patterns=_as_names(frozen_module_patterns),
            loss_reduction=_loss_reduction_to_proto(loss_reduction),
            dropout=dropout,
        )
        details = pb.SessionDetails(name=name, metadata=user_metadata, idle_seconds=idle_seconds)
        client = self._create_session(_new_session_request(config, adapter_digest, details))
        _warn_if_overruled("rank", asked=rank, default=32, used=client.config.rank)
        _warn_if_overruled("alpha", asked=alpha, default=32.0, used=client.config.alpha)
        return client

    def create_full_training_client(
        self,
        base_model: str | None = None,
        *,
        components: Sequence[str] | None = None,
        value_head: bool = False,
        loss_reduction: str = "token_mean",
        adapter_digest: str | None = None,
        name: str = "",
        user_metadata: Mapping[str, str] | None = None,
        idle_seconds: float | None = None,
    ) -> TrainingClient:
        """Start a full-parameter session, which trains the model or parts of it whole, without LoRA.

        No other session can be open beside it. The weights that it publishes are named and used as an adapter is.

        Args:
            base_model: If given, the name that the trainer's model must have.
            components: What to train: `["all"]` for the whole model, or some of `"mlp"`, `"experts"` and `"router"`.
                The default is those of these three that the model has.
            value_head: Adds a value head, which makes the session a critic.
            loss_reduction: `"token_mean"` or `"sum"`, as in `create_lora_training_client`.
            adapter_digest: Starts from these published weights, and takes their components.
            name: The session's name, as in `create_lora_training_client`.
            user_metadata: Its metadata.
            idle_seconds: Its expiry.

        Returns:
            The session's client.

        Raises:
            ValueError: If the trainer serves another model, there is no component, or `loss_reduction` is unknown.
            ServiceError: `FAILED_PRECONDITION` if another session is open.
        """
        self._check_base_model(base_model)
        chosen = _as_names(self.get_model_info().components if components is None else components)
        if not chosen:
            raise ValueError("a full-parameter session needs at least one component")
        config = pb.SessionConfig(
            components=chosen, value_head=value_head, loss_reduction=_loss_reduction_to_proto(loss_reduction)
        )
        details = pb.SessionDetails(name=name, metadata=user_metadata, idle_seconds=idle_seconds)
        client = self._create_session(_new_session_request(config, adapter_digest, details))
        used = list(client.config.components)
        if components is not None and set(chosen) != set(used):
            _log.warning("samebits: components=%s is ignored, since the session's weights have %s", chosen, used)
        return client

    def create_training_client_from_state(
        self,
        path: str,
        *,
        name: str = "",
        user_metadata: Mapping[str, str] | None = None,
        idle_seconds: float | None = None,
    ) -> TrainingClient:
        """Start a session with a checkpoint's settings and weights, and a fresh optimizer.

        Args:
            path: The checkpoint's `samebits://` path, from `TrainingClient.save_state` or `list_checkpoints`.
            name: The session's name, as in `create_lora_training_client`.
            user_metadata: Its metadata.
            idle_seconds: Its expiry.

        Returns:
            The new session's client.

        Raises:
            ServiceError: `NOT_FOUND` for an unknown checkpoint, `FAILED_PRECONDITION` for one of another model, and
                `DATA_LOSS` for a damaged one.
        """
        details = pb.SessionDetails(name=name, metadata=user_metadata, idle_seconds=idle_seconds)
        return self._create_session(pb.CreateSessionRequest(checkpoint_path=path, details=details))

    def create_training_client_from_state_with_optimizer(
        self,
        path: str,
        *,
        name: str = "",
        user_metadata: Mapping[str, str] | None = None,
        idle_seconds: float | None = None,
    ) -> TrainingClient:
        """Start a session that goes on, bit for bit, from a checkpoint's weights, optimizer state and step.

        Args:
            path: The checkpoint's `samebits://` path, from `TrainingClient.save_state` or `list_checkpoints`.
            name: The session's name, as in `create_lora_training_client`.
            user_metadata: Its metadata.
            idle_seconds: Its expiry.

        Returns:
            The new session's client.

        Raises:
            ServiceError: As for `create_training_client_from_state`.
        """
        details = pb.SessionDetails(name=name, metadata=user_metadata, idle_seconds=idle_seconds)
        return self._create_session(pb.CreateSessionRequest(checkpoint_path=path, with_optimizer=True, details=details))

    def _create_session(self, request: pb.CreateSessionRequest) -> TrainingClient:
        request.idempotency_key = uuid.uuid4().hex  # so that a retry cannot open a second session

        def create() -> TrainingClient:
            session = self.call(self._stub.CreateSession, request).session
            client = TrainingClient(self, session)
            if session.interrupted:  # the trainer made it, and restarted before it could answer
                client.resume()
            return client

        return run_retriably(self._pool, create)

    def _check_base_model(self, base_model: str | None) -> None:
        if base_model is None:
            return
        served = self.get_model_info().name
        if served != base_model:
            raise ValueError(f"the trainer at {self.address} serves '{served}', not '{base_model}'")

    def create_sampling_client(
        self, model_path: str | None = None, base_model: str | None = None, adapter_digest: str = ""
    ) -> SamplingClient:
        """Make a client that samples and scores with fixed weights: by default, the base model's.

        Args:
            model_path: The `path` of a named export, from `TrainingClient.save_weights_for_sampler`.
            base_model: If given, the name that the trainer's model must have.
            adapter_digest: An uploaded or published adapter. `model_path` overrides it.

        Returns:
            The sampling client.

        Raises:
            ValueError: If the trainer serves another model.
            ServiceError: `NOT_FOUND` if there is no export at `model_path`.
        """
        self._check_base_model(base_model)
        if model_path is not None:
            adapter_digest = self._exported_adapter(model_path)
        return SamplingClient(self, adapter_digest)

    def _exported_adapter(self, path: str) -> str:
        for checkpoint in self.list_checkpoints():
            if checkpoint.path == path and checkpoint.adapter_digest:
                return checkpoint.adapter_digest
        raise ServiceError(
            grpc.StatusCode.NOT_FOUND,
            f"there is no sampler export '{path}'; a session makes one with save_weights_for_sampler(NAME), also after"
            " it has loaded a training checkpoint",
        )

    def list_sessions(self) -> list[pb.Session]:
        """List your open sessions.

        Returns:
            The sessions, oldest first. Each has its `session_id`, `config`, `details` and `step`, when it was
                `last_used`, and whether a restart of the trainer has `interrupted` it.

        Raises:
            ServiceError: If the call fails.
        """
        reply = self.call(self._stub.ListSessions, pb.ListSessionsRequest())
        return list(reply.sessions)

    def get_training_client(self, session_id: str) -> TrainingClient:
        """Attach to a session that is already open, as after a restart of your own program.

        Args:
            session_id: The session's id, from `TrainingClient.session_id` or `list_sessions`.

        Returns:
            A client for the session.

        Raises:
            ServiceError: `NOT_FOUND` if there is no such session.
        """
        for session in self.list_sessions():
            if session.session_id == session_id:
                return TrainingClient(self, session)
        raise ServiceError(grpc.StatusCode.NOT_FOUND, f"there is no session '{session_id}'")

    def list_checkpoints(self, session_id: str = "") -> list[pb.Checkpoint]:
        """List your training checkpoints and named sampler exports.

        Args:
            session_id: If given, only those that this session saved.

        Returns:
            The checkpoints, oldest first. Each has its `path`, its `step` and when it was `created`. An export also
                has its `adapter_digest`.

        Raises:
            ServiceError: If the call fails.
        """
        reply = self.call(self._stub.ListCheckpoints, pb.ListCheckpointsRequest(session_id=session_id))
        return list(reply.checkpoints)

    def delete_checkpoint(self, path: str) -> None:
        """Delete a training checkpoint or a named sampler export.

        Args:
            path: Its `samebits://` path.

        Raises:
            ServiceError: `NOT_FOUND` if there is nothing at that path.
        """
        self.call(self._stub.DeleteCheckpoint, pb.DeleteCheckpointRequest(path=path))

    create_lora_training_client_async = threaded(create_lora_training_client)
    """`create_lora_training_client` as a coroutine, with the same arguments and result."""

    create_full_training_client_async = threaded(create_full_training_client)
    """`create_full_training_client` as a coroutine, with the same arguments and result."""

    create_training_client_from_state_async = threaded(create_training_client_from_state)
    """`create_training_client_from_state` as a coroutine, with the same arguments and result."""

    create_training_client_from_state_with_optimizer_async = threaded(create_training_client_from_state_with_optimizer)
    """`create_training_client_from_state_with_optimizer` as a coroutine, with the same arguments and result."""

    create_sampling_client_async = threaded(create_sampling_client)
    """`create_sampling_client` as a coroutine, with the same arguments and result."""

    list_sessions_async = threaded(list_sessions)
    """`list_sessions` as a coroutine, with the same arguments and result."""

    list_checkpoints_async = threaded(list_checkpoints)
    """`list_checkpoints` as a coroutine, with the same arguments and result."""

    delete_checkpoint_async = threaded(delete_checkpoint)
    """`delete_checkpoint` as a coroutine, with the same arguments and result."""


def _new_session_request(
    config: pb.SessionConfig, adapter_digest: str | None, details: pb.SessionDetails
) -> pb.CreateSessionRequest:
    request = pb.CreateSessionRequest(config=config, details=details)
    if adapter_digest is not None:
        request.adapter_digest = adapter_digest
    return request


def _loss_reduction_to_proto(name: str) -> "pb.LossReduction.ValueType":
    if name not in _LOSS_REDUCTIONS:
        raise ValueError(f"unknown loss_reduction '{name}'; the valid ones are {', '.join(_LOSS_REDUCTIONS)}")
    return _LOSS_REDUCTIONS[name]


def _as_names(names: Sequence[str]) -> Sequence[str]:
    """Read a lone string as one name, and not as a name for each of its letters."""
    return [names] if isinstance(names, str) else names


def _warn_if_overruled(name: str, *, asked: float, default: float, used: float) -> None:
    """A session that starts from an adapter has that adapter's settings, whatever its caller chose."""
    if asked != default and not math.isclose(asked, used, rel_tol=1e-6):
        _log.warning("samebits: %s=%s is ignored, since the session's adapter has %s %s", name, asked, name, used)
