"""The parity service's client: replay rollouts bit by bit, and gate a live sampler."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import grpc

from samebits_client import features
from samebits_client.channel import Tls
from samebits_client.connection import Connection, split
from samebits_client.errors import service_error
from samebits_client.fingerprint import Fingerprint
from samebits_client.futures import APIFuture, awaited
from samebits_client.rollouts import Rollout
from samebits_client.v1 import gate_pb2, gate_pb2_grpc, parity_pb2, parity_pb2_grpc
from samebits_client.verdict import Verdict


@dataclass(frozen=True)
class Replayed:
    """The replay of one rollout.

    Attributes:
        logprobs: Each sampled token's recomputed logprob, which is -inf outside the sampling support.
        verdict: The verdict on this rollout alone.
        fingerprint: The program that replayed it.
        adapter_digest: The adapter that replayed it; empty for the base model.
        head_only: Whether only the LM head ran. The layers before it, and the base weights, were then not checked.
    """

    logprobs: Sequence[float]
    verdict: Verdict
    fingerprint: Fingerprint
    adapter_digest: str
    head_only: bool

    def to_proto(self) -> parity_pb2.Replayed:
        """Convert the replay for the generated stubs.

        Returns:
            The protobuf message.
        """
        return parity_pb2.Replayed(
            logprobs=self.logprobs,
            verdict=self.verdict.to_proto(),
            fingerprint=self.fingerprint.to_proto(),
            adapter_digest=self.adapter_digest,
            head_only=self.head_only,
        )

    @staticmethod
    def from_proto(m: parity_pb2.Replayed) -> "Replayed":
        """Read a replay from the generated stubs.

        Args:
            m: The protobuf message.

        Returns:
            The replay.
        """
        return Replayed(
            logprobs=list(m.logprobs),
            verdict=Verdict.from_proto(m.verdict),
            fingerprint=Fingerprint.from_proto(m.fingerprint),
            adapter_digest=m.adapter_digest,
            head_only=m.head_only,
        )


@dataclass(frozen=True)
class ReplayResult:
    """What `ParityClient.replay` found.

    Attributes:
        rollouts: Each rollout's replay, in order.
    """

    rollouts: Sequence[Replayed]

    @property
    def verdict(self) -> Verdict:
        """The verdict on all rollouts together."""
        return sum((rollout.verdict for rollout in self.rollouts), start=Verdict())


def cut_short(report_so_far: gate_pb2.GateReport, reason: str) -> gate_pb2.GateReport:
    """Make the last report of a gate run that ended early.

    Args:
        report_so_far: The report that came with the run's latest progress.
        reason: Why the run ended.

    Returns:
        A copy of the report, with the reason in it.
    """
    report = gate_pb2.GateReport()
    report.CopyFrom(report_so_far)
    report.error = report.error or reason
    report.summary += f" It ended early: {reason}."
    return report


def failed(report: gate_pb2.GateReport) -> bool:
    """Say whether a gate run has found the build at fault. Nothing that happens later takes that back.

    Args:
        report: The run's report, which need not be its last.

    Returns:
        True after a mismatch, or after a gap beyond the thresholds.
    """
    return report.result in (gate_pb2.GATE_RESULT_MISMATCH, gate_pb2.GATE_RESULT_BEYOND_THRESHOLDS)


class ParityClient(Connection):
    """A connection to the parity service, which recomputes what a sampler did and compares the bits.

    Args:
        address: The parity service's `host:port`. Its usual port is 50052.
        retry_seconds: For how long a call is tried again while the server is unavailable.
        token: The bearer token. By default it is read from `SAMEBITS_CLIENT_TOKEN`.
        tls: The TLS files. By default they come from `Tls.from_environment`.
        timeout: Each call's deadline, in seconds.
    """

    def __init__(
        self,
        address: str,
        retry_seconds: float = 30.0,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(address, retry_seconds, token=token, tls=tls, timeout=timeout)
        self._parity_stub = parity_pb2_grpc.ParityServiceStub(self.channel)
        self._gate_stub = gate_pb2_grpc.GateServiceStub(self.channel)

    def replay(
        self,
        rollouts: Iterable[Rollout],
        adapter_digest: str | None = None,
        accumulator: str = "",
        head_only: bool = False,  # noqa: FBT001, FBT002
    ) -> APIFuture[ReplayResult]:
        """Recompute the rollouts' logprobs and draws, and compare them with the recorded ones.

        A mismatch is a verdict, not an error. A rollout without logprobs is scored, and compares no token.

        Args:
            rollouts: The rollouts. A large batch is sent as several calls.
            adapter_digest: The adapter to replay all of them with, or empty for the base model. By default each
                rollout is replayed with its own. Send adapters first, with `upload_adapter`.
            accumulator: The accumulator to replay all of them with, such as `"hopper"`. By default it is each
                rollout's own, or else the server's.
            head_only: Runs only the LM head, on each rollout's `hidden_states`.

        Returns:
            A future of each rollout's replay, and of the verdict on them all.

        Raises:
            ServiceError: From the future. `INVALID_ARGUMENT` for a malformed rollout, and `NOT_FOUND` for an adapter
                that was not uploaded.
        """
        parts = list(split(rollout.to_proto() for rollout in rollouts))

        def replay_parts() -> ReplayResult:
            replayed: list[Replayed] = []
            for part in parts:
                self.require_features(features.needed_by_samples(part))
                request = parity_pb2.ReplayRequest(
                    rollouts=part, adapter_digest=adapter_digest, accumulator=accumulator, head_only=head_only
                )
                reply = self.call(self._parity_stub.Replay, request)
                replayed.extend(Replayed.from_proto(message) for message in reply.rollouts)
            return ReplayResult(replayed)

        return self.submit(replay_parts)

    def gate(self, request: gate_pb2.GateRequest) -> Iterator[gate_pb2.GateResponse]:
        """Probe a live sampler with seeded requests, and judge every answer.

        If the call fails after the first probe began, a report of what ran still comes. Then the error is raised,
        unless the build was found at fault and no file is left half sent.

        Args:
            request: The sampler and the probes. `proto/samebits/v1/gate.proto` describes each field.

        Yields:
            Events with `progress`, then one with the `report`, and then the chunks of the report's files.

        Raises:
            ServiceError: If the run could not be completed.
        """
        call = self._gate_stub.Gate(request)
        report_so_far = None
        has_report = False
        is_within_file = False
        try:
            for event in call:
                if event.HasField("report_so_far"):
                    report_so_far = event.report_so_far
                if event.HasField("report"):
                    has_report = True
                is_within_file = event.HasField("file")
                yield event
        except grpc.RpcError as rpc_error:
            error = service_error(rpc_error)
            if not has_report and report_so_far is not None:
                report = cut_short(report_so_far, reason=str(error))
                yield gate_pb2.GateResponse(report=report)
                if failed(report) and not is_within_file:
                    return
            raise error from None
        finally:
            call.cancel()

    replay_async = awaited(replay)
    """`replay` as a coroutine, with the same arguments. Awaiting it gives the `ReplayResult` itself."""
