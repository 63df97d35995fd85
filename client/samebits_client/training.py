"""One training session."""

import importlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from samebits_client.connection import APIFuture, Connection, queued, split, threaded
from samebits_client.data import Datum, TensorData
from samebits_client.sampling import SamplingClient
from samebits_client.v1 import trainer_pb2 as pb
from samebits_client.v1 import trainer_pb2_grpc

T = TypeVar("T")
LossConfig = Mapping[str, float | str]


@dataclass(frozen=True)
class AdamParams:
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 for no clipping


@dataclass(frozen=True)
class ForwardBackwardOutput:
    loss_fn_outputs: Sequence[Mapping[str, TensorData]]  # for each datum: "logprobs", "state_values", "entropy"
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class OptimStepOutput:
    metrics: Mapping[str, float]


class TrainingClient:
    """Calls run in the order in which they were made, so there is no need to wait between them."""

    def __init__(self, connection: Connection, session: pb.Session) -> None:
        self._connection, self.session_id, self.config = connection, session.session_id, session.config
        self._incarnation = session.incarnation
        self._stub = trainer_pb2_grpc.TrainerServiceStub(connection.channel)
        self._queue = ThreadPoolExecutor(1, "samebits-session")

    def _send(self, rpc: Callable[[Any], T], request: Any) -> T:
        # The id makes a retry safe: the server applies a call once.
        request.call.CopyFrom(
            pb.Call(session_id=self.session_id, call_id=uuid.uuid4().hex, incarnation=self._incarnation)
        )
        return self._connection.call(rpc, request)

    def _enqueue(self, job: Callable[..., T], *args: Any) -> APIFuture[T]:
        return APIFuture(self._queue.submit(job, *args))

    def _run(self, data: Sequence[pb.Datum], settings: pb.Work, backward: bool) -> ForwardBackwardOutput:
        outputs: list[dict[str, TensorData]] = []
        rpc: Any = self._stub.ForwardBackward if backward else self._stub.Forward
        for run in split(data):
            request = (pb.ForwardBackwardRequest if backward else pb.ForwardRequest)(work=settings)
            request.work.first_datum, request.work.more = len(outputs), len(outputs) + len(run) < len(data)
            request.work.data.extend(run)
            reply = self._send(rpc, request)
            outputs += [{f.name: TensorData(list(v), "float32") for f, v in out.ListFields()} for out in reply.outputs]
        return ForwardBackwardOutput(outputs, dict(reply.metrics))

    def forward(
        self,
        data: Sequence[Datum],
        loss_fn: str,
        loss_fn_config: LossConfig | None = None,
        include_entropy: bool = False,
    ) -> APIFuture[ForwardBackwardOutput]:
        """Outputs and metrics, with no gradient."""
        return self._enqueue(self._run, _messages(data), _work(loss_fn, loss_fn_config, include_entropy), False)

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss_fn: str,
        loss_fn_config: LossConfig | None = None,
        include_entropy: bool = False,
    ) -> APIFuture[ForwardBackwardOutput]:
        """Also add the loss's gradient to the session's: all of it, or on an error none."""
        return self._enqueue(self._run, _messages(data), _work(loss_fn, loss_fn_config, include_entropy), True)

    def forward_backward_custom(
        self, data: Sequence[Datum], loss_fn: Callable[[Sequence[Datum], list[Any]], tuple[Any, Mapping[str, float]]]
    ) -> APIFuture[ForwardBackwardOutput]:
        """Train on `loss_fn(data, logprobs) -> (loss, metrics)`, written in torch. Its gradient is never divided."""
        torch, data, messages = importlib.import_module("torch"), list(data), _messages(data)

        def job() -> ForwardBackwardOutput:
            scored = self._run(messages, pb.Work(loss_fn="cross_entropy"), backward=False)
            logprobs = [output["logprobs"].to_torch().requires_grad_() for output in scored.loss_fn_outputs]
            loss, metrics = loss_fn(data, logprobs)
            for message, gradient in zip(
                messages, torch.autograd.grad(loss, logprobs, materialize_grads=True), strict=True
            ):
                message.logprob_gradients[:] = gradient.tolist()
                message.ClearField("weights")  # the caller's loss has already applied them
            result = self._run(messages, pb.Work(loss_fn="custom"), backward=True)
            ours = {name: value for name, value in result.metrics.items() if not name.startswith("loss:")}
            return ForwardBackwardOutput(result.loss_fn_outputs, {**ours, "loss:sum": loss.item(), **metrics})

        return self._enqueue(job)

    def optim_step(self, adam_params: AdamParams | None = None) -> APIFuture[OptimStepOutput]:
        request = pb.OptimStepRequest(adam=pb.AdamParams(**asdict(adam_params or AdamParams())))
        return self._enqueue(lambda: OptimStepOutput(dict(self._send(self._stub.OptimStep, request).metrics)))

    def save_weights_for_sampler(self, name: str = "") -> APIFuture[pb.PublishResponse]:
        """Publish the current factors. The result has `adapter_digest` and, if they are named, `path`."""
        return self._enqueue(self._send, self._stub.Publish, pb.PublishRequest(name=name))

    def save_weights_and_get_sampling_client(self, name: str | None = None) -> SamplingClient:
        return SamplingClient(self._connection, self.save_weights_for_sampler(name or "").result().adapter_digest)

    def save_state(self, name: str, overwrite: bool = False) -> APIFuture[pb.Checkpoint]:
        """Store the factors and the optimizer's state. The result's `path` names the checkpoint."""
        request = pb.SaveStateRequest(name=name, overwrite=overwrite)
        return self._enqueue(lambda: self._send(self._stub.SaveState, request).checkpoint)

    def load_state(self, path: str) -> APIFuture[pb.LoadStateResponse]:
        """Take a checkpoint's factors, with a fresh optimizer."""
        return self._enqueue(self._send, self._stub.LoadState, pb.LoadStateRequest(path=path))

    def load_state_with_optimizer(self, path: str) -> APIFuture[pb.LoadStateResponse]:
        return self._enqueue(self._send, self._stub.LoadState, pb.LoadStateRequest(path=path, with_optimizer=True))

    def get_tokenizer(self) -> Any:
        return self._connection.get_tokenizer()

    def resume(self) -> int:
        """After a `SessionRestoredError`: accept the checkpoint, and return its step. Calls made before this fail."""

        def job() -> int:
            session = self._send(self._stub.ResumeSession, pb.ResumeSessionRequest()).session
            self._incarnation = session.incarnation
            return session.step

        return self._enqueue(job).result()

    def close(self) -> None:
        """Free the session on the server, after its queued calls."""
        self._enqueue(self._send, self._stub.CloseSession, pb.CloseSessionRequest()).result()

    async def save_weights_and_get_sampling_client_async(self, name: str | None = None) -> SamplingClient:
        return SamplingClient(self._connection, (await self.save_weights_for_sampler(name or "")).adapter_digest)

    forward_async = queued(forward)
    forward_backward_async = queued(forward_backward)
    forward_backward_custom_async = queued(forward_backward_custom)
    optim_step_async = queued(optim_step)
    save_weights_for_sampler_async = queued(save_weights_for_sampler)
    save_state_async = queued(save_state)
    load_state_async = queued(load_state)
    load_state_with_optimizer_async = queued(load_state_with_optimizer)
    resume_async = threaded(resume)
    close_async = threaded(close)


def _messages(data: Sequence[Datum]) -> list[pb.Datum]:
    return [datum.to_proto(index) for index, datum in enumerate(data)]


def _work(loss_fn: str, config: LossConfig | None, include_entropy: bool) -> pb.Work:
    options = {
        name: pb.LossOption(text=value) if isinstance(value, str) else pb.LossOption(number=value)
        for name, value in (config or {}).items()
    }
    return pb.Work(loss_fn=loss_fn, loss_fn_config=options, include_entropy=include_entropy)
