"""The parity service's client."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samebits_client.connection import APIFuture, Connection, awaited, split
from samebits_client.rollouts import Fingerprint, Rollout
from samebits_client.v1 import parity_pb2, parity_pb2_grpc
from samebits_client.verdict import Verdict


@dataclass(frozen=True)
class Replayed:
    """One rollout's recomputed logprobs and verdict, and what they were computed with."""

    logprobs: Sequence[float]
    verdict: Verdict
    fingerprint: Fingerprint
    adapter_digest: str


@dataclass(frozen=True)
class ReplayResult:
    rollouts: Sequence[Replayed]

    @property
    def verdict(self) -> Verdict:
        return sum((rollout.verdict for rollout in self.rollouts), Verdict())


class ParityClient(Connection):
    def replay(
        self, rollouts: Iterable[Rollout], adapter_digest: str | None = None, accumulator: str = ""
    ) -> APIFuture[ReplayResult]:
        """Replay each rollout with its own adapter, which must be uploaded, or all of them with the one named."""
        stub, runs = parity_pb2_grpc.ParityServiceStub(self.channel), list(split(r.to_proto() for r in rollouts))

        def job() -> ReplayResult:
            requests = (
                parity_pb2.ReplayRequest(rollouts=run, adapter_digest=adapter_digest, accumulator=accumulator)
                for run in runs
            )
            return ReplayResult(
                [
                    Replayed(
                        list(r.logprobs),
                        Verdict.from_proto(r.verdict),
                        Fingerprint.from_proto(r.fingerprint),
                        r.adapter_digest,
                    )
                    for request in requests
                    for r in self.call(stub.Replay, request).rollouts
                ]
            )

        return self.submit(job)

    replay_async = awaited(replay)
