"""One training session: forward and backward passes, optimizer steps, checkpoints, and weights for the samplers."""

import copy
import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from samebits_client import features
from samebits_client.calls import CallLog, Operation, SessionRequest
from samebits_client.connection import Connection, split
from samebits_client.data import Datum, TensorData, TensorLike
from samebits_client.errors import run_retriably
from samebits_client.futures import APIFuture, queued, threaded
from samebits_client.pitfalls import Pitfalls
from samebits_client.rollouts import Rollout
from samebits_client.sampling import SamplingClient
from samebits_client.v1 import trainer_pb2 as pb
from samebits_client.v1 import trainer_pb2_grpc

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
_Reply = TypeVar("_Reply")
_log = logging.getLogger(__name__)

LossConfig = Mapping[str, float | str]
"""A loss's options by name, such as `{"clip_high_threshold": 1.28}`."""

CustomLoss = Callable[[Sequence[Datum], list[TensorLike]], tuple[TensorLike, Mapping[str, float]]]
"""A function from the datums and their logprobs, as torch tensors, to a scalar loss and its metrics."""


@dataclass(frozen=True)
class AdamParams:
    """AdamW's settings for one step. For a schedule, pass other values at each step.

    Attributes:
        learning_rate: The step size.
        beta1: The decay of the gradient's running mean.
        beta2: The decay of the squared gradient's running mean.
        eps: Is added to the denominator.
        weight_decay: The decoupled weight decay.
        grad_clip_norm: The largest global norm of the gradient, or 0 for no clipping.
    """

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """The result of a forward pass, with or without a backward pass.

    Attributes:
        loss_fn_outputs: For each datum, arrays with a value for each position: `"logprobs"` for a policy loss,
            `"state_values"` for a value loss, and `"entropy"` if it was asked for.
        metrics: Numbers named `quantity:reduction`, such as `"loss:sum"`. `"differing_fresh_tokens:sum"` counts the
            on-policy tokens whose logprob differs from the sampler's in any bit, and should always be 0.
        program_mismatch: Names the first datum that another base model or arithmetic sampled; empty if there is none.
        staleness: For each datum, how many optimizer steps old its oldest sampled token is. It is 0 for a fresh datum,
            and None for one whose step is not known.
    """

    loss_fn_outputs: Sequence[Mapping[str, TensorData]]
    metrics: Mapping[str, float]
    program_mismatch: str = ""
    staleness: Sequence[int | None] = ()


@dataclass(frozen=True)
class OptimStepOutput:
    """The result of an optimizer step.

    Attributes:
        metrics: `"grad_norm"` before clipping, the `"tokens"` that counted, and the session's `"step"`. With
            autosaving, `"saved_step"` is the step that a crash would now go back to.
    """

    metrics: Mapping[str, float]


class TrainingClient:
    """The client of one training session. Get one from `ServiceClient.create_lora_training_client`.

    Calls run in the order in which they were made, so there is no need to wait between `forward_backward` and
    `optim_step`. A failed call does not stop those that are queued after it. After a restart of the trainer, every
    call's future raises `SessionRestoredError` until `resume` is called.

    Args:
        connection: The connection to the trainer.
        session: The session, as the trainer described it.

    Attributes:
        session_id: The session's id, for `ServiceClient.get_training_client`.
        config: The session's settings, with the defaults filled in.
        details: The session's `name`, `metadata` and `idle_seconds`.
    """

    def __init__(self, connection: Connection, session: pb.Session) -> None:
        self.session_id: str = session.session_id
        self.config: pb.SessionConfig = session.config
        self.details: pb.SessionDetails = session.details
        self._connection = connection
        self._calls = CallLog(connection, session)
        self._stub = trainer_pb2_grpc.TrainerServiceStub(connection.channel)
        self._queue = ThreadPoolExecutor(max_workers=1, thread_name_prefix="samebits-session")
        self._pitfalls = Pitfalls(session)
        self._has_warned_of_program_mismatch = False

    def forward(
        self,
        data: Sequence[Datum],
        loss_fn: str,
        loss_fn_config: LossConfig | None = None,
        include_entropy: bool = False,  # noqa: FBT001, FBT002
    ) -> APIFuture[ForwardBackwardOutput]:
        """Compute a loss's outputs and metrics, without a gradient.

        Args:
            data: At least one datum.
            loss_fn: Any loss of `forward_backward`, or `"value_prediction"` for a critic's values alone.
            loss_fn_config: The loss's options.
            include_entropy: Also returns each token's entropy.

        Returns:
            A future of the per-token outputs and the metrics.

        Raises:
            ValueError: If a datum's field is not an array of numbers.
            ServiceError: From the future. `INVALID_ARGUMENT` names the bad datum, loss or option.
        """
        loss = _loss_to_proto(loss_fn, loss_fn_config, include_entropy=include_entropy)
        return self._enqueue(partial(self._send_batch, data=_data_to_proto(data), loss=loss, backward=False))

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss_fn: str,
        loss_fn_config: LossConfig | None = None,
        include_entropy: bool = False,  # noqa: FBT001, FBT002
    ) -> APIFuture[ForwardBackwardOutput]:
        """Compute a loss, and add its gradient to the session's: all of it, or after an error none of it.

        Gradients accumulate over calls, until `optim_step`.

        Args:
            data: At least one datum. The trainer packs them into micro-batches, which changes no logprob.
            loss_fn: `"cross_entropy"`, `"importance_sampling"`, `"ppo"` (also named `"policy_loss"`), `"cispo"`,
                `"drgrpo"`, `"gspo"`, `"dro"`, `"sao"`, `"score_centering"`, `"opd"` (on-policy distillation) or
                `"value_loss"`.
            loss_fn_config: The loss's options, such as `{"clip_low_threshold": 0.8, "clip_high_threshold": 1.28}`.
            include_entropy: Also returns each token's entropy.

        Returns:
            A future of the per-token outputs and the metrics.

        Raises:
            ValueError: If a datum's field is not an array of numbers.
            ServiceError: From the future. `INVALID_ARGUMENT` names the bad datum, loss or option, and
                `RESOURCE_EXHAUSTED` means that the trainer had no memory for this call.
        """
        loss = _loss_to_proto(loss_fn, loss_fn_config, include_entropy=include_entropy)
        return self._enqueue(partial(self._send_batch, data=_data_to_proto(data), loss=loss, backward=True))

    def forward_backward_custom(self, data: Sequence[Datum], loss_fn: CustomLoss) -> APIFuture[ForwardBackwardOutput]:
        """Train on a loss of your own, written in torch as a function of the logprobs.

        The function runs in this process, and costs the trainer one more forward pass. Its gradient is never divided
        by a token count, and the datums' `weights` are the function's to apply.

        Args:
            data: At least one datum, each with `target_tokens`.
            loss_fn: Is called as `loss_fn(data, logprobs)`, with a tensor of its targets' shape for each datum. It
                returns a scalar tensor and a dictionary of metrics.

        Returns:
            A future of the logprobs and the metrics, which include yours.

        Raises:
            ValueError: If a datum's field is not an array of numbers.
            ServiceError: From the future, as for `forward_backward`.
        """
        torch = importlib.import_module("torch")
        data = list(data)  # the caller may change its list while the call is queued
        messages = _data_to_proto(data)

        def job(operation: Operation) -> ForwardBackwardOutput:
            scored = self._send_batch(operation, data=messages, loss=pb.Work(loss_fn="cross_entropy"), backward=False)
            logprobs = [output["logprobs"].to_torch().requires_grad_() for output in scored.loss_fn_outputs]
            loss, custom_metrics = loss_fn(data, logprobs)
            gradients = torch.autograd.grad(loss, logprobs, materialize_grads=True)

            with_gradients = _with_logprob_gradients(messages, gradients)
            result = self._send_batch(operation, data=with_gradients, loss=pb.Work(loss_fn="custom"), backward=True)
            metrics = {name: value for name, value in result.metrics.items() if not name.startswith("loss:")}
            return replace(result, metrics={**metrics, "loss:sum": loss.item(), **custom_metrics})

        return self._enqueue(job)

    def optim_step(self, adam_params: AdamParams | None = None) -> APIFuture[OptimStepOutput]:
        """Apply the accumulated gradient with AdamW, and clear it.

        Samplers do not see the new weights until you publish them with `save_weights_and_get_sampling_client`.

        Args:
            adam_params: The optimizer's settings for this step; by default `AdamParams()`.

        Returns:
            A future of the step's metrics.

        Raises:
            ServiceError: From the future. `FAILED_PRECONDITION` if the gradient is not finite. It is then dropped, and
                the weights and the optimizer's state stay as they were.
        """
        adam = pb.AdamParams(**asdict(adam_params or AdamParams()))
        request = pb.OptimStepRequest(adam=adam)
        return self._enqueue_call(self._stub.OptimStep, request, lambda reply: OptimStepOutput(dict(reply.metrics)))

    def save_weights_for_sampler(self, name: str = "") -> APIFuture[pb.PublishResponse]:
        """Publish the current weights to the samplers, as an adapter.

        Args:
            name: If given, the export is kept under this name until it is deleted. An unnamed one is kept while it is
                the session's latest, or among the most recently used.

        Returns:
            A future of the `adapter_digest`, the `step` and, for a named export, its `path`.

        Raises:
            ServiceError: From the future. `FAILED_PRECONDITION` if a sampler refuses the adapter.
        """
        request = pb.PublishRequest(name=name)
        return self._enqueue(lambda operation: operation.send(self._stub.Publish, request))

    def save_weights_and_get_sampling_client(self, name: str | None = None) -> SamplingClient:
        """Publish the current weights, and wait until the samplers serve them.

        Args:
            name: If given, the export is kept under this name until it is deleted.

        Returns:
            A client that samples with exactly these weights, whatever the session does later.

        Raises:
            ServiceError: As for `save_weights_for_sampler`.
        """
        return self._publish_for_sampling(name).result()

    async def save_weights_and_get_sampling_client_async(self, name: str | None = None) -> SamplingClient:
        """Run `save_weights_and_get_sampling_client` as a coroutine.

        Args:
            name: If given, the export is kept under this name until it is deleted.

        Returns:
            A client that samples with exactly these weights.

        Raises:
            ServiceError: As for `save_weights_for_sampler`.
        """
        return await self._publish_for_sampling(name)

    def _publish_for_sampling(self, name: str | None) -> APIFuture[SamplingClient]:
        def sampling_client(reply: pb.PublishResponse) -> SamplingClient:
            return SamplingClient(self._connection, reply.adapter_digest)

        return self._enqueue_call(self._stub.Publish, pb.PublishRequest(name=name or ""), sampling_client)

    def save_state(self, name: str, overwrite: bool = False) -> APIFuture[pb.Checkpoint]:  # noqa: FBT001, FBT002
        """Store the weights and the optimizer's state on the trainer. A gradient not yet stepped is left out.

        Args:
            name: Up to 128 letters, digits, dots, underscores and hyphens, starting with a letter or a digit.
            overwrite: Replaces this session's checkpoint of that name.

        Returns:
            A future of the checkpoint, whose `path` names it from now on.

        Raises:
            ServiceError: From the future. `ALREADY_EXISTS` if the name is taken, and `RESOURCE_EXHAUSTED` if the
                trainer's disk is full.
        """
        request = pb.SaveStateRequest(name=name, overwrite=overwrite)
        return self._enqueue_call(self._stub.SaveState, request, lambda reply: reply.checkpoint)

    def load_state(self, path: str) -> APIFuture[pb.LoadStateResponse]:
        """Take a checkpoint's weights. The gradient, the optimizer's state and the step start afresh.

        Args:
            path: The path of a checkpoint with this session's rank, scale and target modules.

        Returns:
            A future of a reply whose `session` describes the session now.

        Raises:
            ServiceError: From the future. `NOT_FOUND` for an unknown checkpoint, and `DATA_LOSS` for a damaged one.
        """
        request = pb.LoadStateRequest(path=path)
        return self._enqueue(lambda operation: operation.send(self._stub.LoadState, request))

    def load_state_with_optimizer(self, path: str) -> APIFuture[pb.LoadStateResponse]:
        """Take a checkpoint's weights, optimizer state and step, so that training goes on from it bit for bit.

        Args:
            path: The path of a checkpoint with this session's rank, scale and target modules.

        Returns:
            A future of a reply whose `session` describes the session now.

        Raises:
            ServiceError: From the future, as for `load_state`.
        """
        request = pb.LoadStateRequest(path=path, with_optimizer=True)
        return self._enqueue(lambda operation: operation.send(self._stub.LoadState, request))

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Fetch the base model's tokenizer from the trainer, once. This needs transformers, but not torch.

        Returns:
            The tokenizer, with its chat template.

        Raises:
            ServiceError: `NOT_FOUND` if the model has no tokenizer.
        """
        return self._connection.get_tokenizer()

    def resume(self) -> int:
        """Accept, after a `SessionRestoredError`, that the session went back to a checkpoint.

        Calls that were made before this one fail, so none of them lands on the older weights.

        Returns:
            The step to go on from.

        Raises:
            ServiceError: If the call fails.
        """

        def accept(reply: pb.ResumeSessionResponse) -> int:
            self._calls.incarnation = reply.session.incarnation
            return reply.session.step

        return self._enqueue_call(self._stub.ResumeSession, pb.ResumeSessionRequest(), accept).result()

    def close(self) -> None:
        """Free the session on the trainer, after its queued calls. Its checkpoints and published adapters stay.

        Raises:
            ServiceError: If the call fails.
        """
        request = pb.CloseSessionRequest()
        self._enqueue(lambda operation: operation.send(self._stub.CloseSession, request)).result()

    forward_async = queued(forward)
    """`forward` as a coroutine, with the same arguments. Awaiting it gives the future."""

    forward_backward_async = queued(forward_backward)
    """`forward_backward` as a coroutine, with the same arguments. Awaiting it gives the future."""

    forward_backward_custom_async = queued(forward_backward_custom)
    """`forward_backward_custom` as a coroutine, with the same arguments. Awaiting it gives the future."""

    optim_step_async = queued(optim_step)
    """`optim_step` as a coroutine, with the same arguments. Awaiting it gives the future."""

    save_weights_for_sampler_async = queued(save_weights_for_sampler)
    """`save_weights_for_sampler` as a coroutine, with the same arguments. Awaiting it gives the future."""

    save_state_async = queued(save_state)
    """`save_state` as a coroutine, with the same arguments. Awaiting it gives the future."""

    load_state_async = queued(load_state)
    """`load_state` as a coroutine, with the same arguments. Awaiting it gives the future."""

    load_state_with_optimizer_async = queued(load_state_with_optimizer)
    """`load_state_with_optimizer` as a coroutine, with the same arguments. Awaiting it gives the future."""

    resume_async = threaded(resume)
    """`resume` as a coroutine, with the same result."""

    close_async = threaded(close)
    """`close` as a coroutine."""

    def _enqueue(self, job: Callable[[Operation], T]) -> APIFuture[T]:
        """Queue a job behind the session's earlier ones, so that `ServiceError.retry` can safely repeat it."""
        operation = Operation(self._calls)
        run_operation = partial(operation.run, job)
        return APIFuture(self._queue.submit(run_retriably, self._queue, run_operation))

    def _enqueue_call(
        self, rpc: Callable[[Any], _Reply], request: SessionRequest, make_result: Callable[[_Reply], T]
    ) -> APIFuture[T]:
        """Queue a single call, whose reply `make_result` turns into the future's result."""
        return self._enqueue(lambda operation: make_result(operation.send(rpc, request)))

    def _send_batch(
        self, operation: Operation, *, data: Sequence[pb.Datum], loss: pb.Work, backward: bool
    ) -> ForwardBackwardOutput:
        """Send a batch in as many calls as its size needs. The last call commits it, and has the metrics of all."""
        self._connection.require_features(
            features.needed_by_samples(span for datum in data for span in datum.sampled_spans)
        )
        # The two RPCs have messages of their own, with the same fields.
        rpc: Callable[[Any], Any] = self._stub.ForwardBackward if backward else self._stub.Forward
        outputs: list[dict[str, TensorData]] = []
        staleness: list[int | None] = []
        program_mismatch = ""
        for part in split(data):
            already_sent = len(outputs)
            request = pb.ForwardBackwardRequest(work=loss) if backward else pb.ForwardRequest(work=loss)
            request.work.data.extend(part)
            request.work.first_datum = already_sent
            request.work.more = already_sent + len(part) < len(data)
            reply = operation.send(rpc, request, continues_batch=already_sent > 0)
            outputs.extend(_output_from_proto(output) for output in reply.outputs)
            staleness.extend(output.staleness if output.HasField("staleness") else None for output in reply.outputs)
            program_mismatch = program_mismatch or reply.program_mismatch
        self._pitfalls.check(data, loss, outputs, backward=backward)
        if program_mismatch and not self._has_warned_of_program_mismatch:
            self._has_warned_of_program_mismatch = True
            _log.warning("samebits: program mismatch in the session %s: %s", self.session_id, program_mismatch)
        return ForwardBackwardOutput(
            outputs, metrics=dict(reply.metrics), program_mismatch=program_mismatch, staleness=staleness
        )


def _data_to_proto(data: Sequence[Datum]) -> list[pb.Datum]:
    messages = []
    for index, datum in enumerate(data):
        if isinstance(datum, Rollout):
            raise TypeError(f"datum {index} is a Rollout; pass its to_datum(advantage=...)")
        messages.append(datum.to_proto(index))
    return messages


def _loss_to_proto(loss_fn: str, config: LossConfig | None, *, include_entropy: bool) -> pb.Work:
    """Return a `Work` message that has no data yet."""
    options = {}
    for name, value in (config or {}).items():
        options[name] = pb.LossOption(text=value) if isinstance(value, str) else pb.LossOption(number=value)
    return pb.Work(loss_fn=loss_fn, loss_fn_config=options, include_entropy=include_entropy)


def _output_from_proto(output: pb.DatumOutput) -> dict[str, TensorData]:
    """Return the per-token outputs that the trainer filled in."""
    values = {"logprobs": output.logprobs, "state_values": output.state_values, "entropy": output.entropy}
    arrays = {name: TensorData(list(given), dtype="float32") for name, given in values.items() if given}
    if output.targets_per_token:
        arrays["logprobs"] = TensorData(arrays["logprobs"], shape=[-1, output.targets_per_token])
    return arrays


def _with_logprob_gradients(messages: list[pb.Datum], gradients: Sequence[TensorLike]) -> list[pb.Datum]:
    """Return the datums for the loss "custom". They are copies, since a retry must find the originals as they were."""
    copies = copy.deepcopy(messages)
    for message, gradient in zip(copies, gradients, strict=True):
        message.logprob_gradients[:] = gradient.flatten().tolist()
        message.ClearField("weights")  # the caller's loss has already applied them
    return copies
