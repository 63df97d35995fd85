"""The verdict of a replay."""

from dataclasses import asdict, dataclass, fields, replace
from enum import IntEnum

from samebits_client.v1 import parity_pb2


class Outcome(IntEnum):
    """proto/samebits/v1/parity.proto describes each. Over several rollouts, the highest holds."""

    NO_EVIDENCE = parity_pb2.OUTCOME_NO_EVIDENCE
    PARITY = parity_pb2.OUTCOME_PARITY
    CANNOT_REPLAY = parity_pb2.OUTCOME_CANNOT_REPLAY
    ROUNDED_LOGPROBS = parity_pb2.OUTCOME_ROUNDED_LOGPROBS
    DRAW_MISMATCH = parity_pb2.OUTCOME_DRAW_MISMATCH
    ROUTING_MISMATCH = parity_pb2.OUTCOME_ROUTING_MISMATCH
    NUMERICAL_MISMATCH = parity_pb2.OUTCOME_NUMERICAL_MISMATCH
    VERSION_MISMATCH = parity_pb2.OUTCOME_VERSION_MISMATCH
    PROGRAM_MISMATCH = parity_pb2.OUTCOME_PROGRAM_MISMATCH

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def exit_code(self) -> int:
        """0 for parity, 1 for a mismatch, and 2 where replay could not judge."""
        return 0 if self is Outcome.PARITY else 1 if self >= Outcome.DRAW_MISMATCH else 2


@dataclass(frozen=True)
class Difference:
    rollout: int
    index: int
    token: int
    recorded: float
    replayed: float
    drawn_token: int | None


@dataclass(frozen=True)
class RouteDifference:
    rollout: int
    position: int
    layer: int
    recorded: list[int]
    replayed: list[int]

    def __str__(self) -> str:
        return (
            f"position {self.position}, layer {self.layer}: recorded experts {self.recorded}, replayed {self.replayed}"
        )


_SUMMED = (
    *("rollouts", "tokens_compared", "tokens_differing", "greedy_tokens", "draws_checked", "draws_differing"),
    *("routes_compared", "routes_differing"),
)


@dataclass(frozen=True)
class Verdict:
    """`a + b` is the verdict on a's rollouts followed by b's."""

    outcome: Outcome = Outcome.NO_EVIDENCE
    reason: str = ""
    rollouts: int = 0
    tokens_compared: int = 0
    tokens_differing: int = 0
    greedy_tokens: int = 0
    draws_checked: int = 0
    draws_differing: int = 0
    max_ulps: int = 0
    max_nats: float = 0.0
    k3: float = 0.0
    first_difference: Difference | None = None
    routes_compared: int = 0
    routes_differing: int = 0
    first_route: RouteDifference | None = None

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PARITY

    def __add__(self, later: "Verdict") -> "Verdict":
        first, decisive = later.first_difference, later if later.outcome > self.outcome or not self.rollouts else self
        route = later.first_route and replace(later.first_route, rollout=later.first_route.rollout + self.rollouts)
        compared = max(self.tokens_compared + later.tokens_compared, 1)
        return Verdict(
            decisive.outcome,
            decisive.reason,
            **{name: getattr(self, name) + getattr(later, name) for name in _SUMMED},
            max_ulps=max(self.max_ulps, later.max_ulps),
            max_nats=max(self.max_nats, later.max_nats),
            k3=(self.k3 * self.tokens_compared + later.k3 * later.tokens_compared) / compared,
            first_difference=self.first_difference or (first and replace(first, rollout=first.rollout + self.rollouts)),
            first_route=self.first_route or route,
        )

    def to_proto(self) -> parity_pb2.Verdict:
        return parity_pb2.Verdict(**asdict(self))

    @staticmethod
    def from_proto(m: parity_pb2.Verdict) -> "Verdict":
        d = m.first_difference
        drawn = d.drawn_token if d.HasField("drawn_token") else None
        first = Difference(d.rollout, d.index, d.token, d.recorded, d.replayed, drawn)
        r = m.first_route
        route = RouteDifference(r.rollout, r.position, r.layer, list(r.recorded), list(r.replayed))
        verdict = Verdict(**{f.name: getattr(m, f.name) for f in fields(Verdict)})
        return replace(
            verdict,
            outcome=Outcome(m.outcome),
            first_difference=first if m.HasField("first_difference") else None,
            first_route=route if m.HasField("first_route") else None,
        )
