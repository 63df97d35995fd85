"""A trainer's settings, as one record that rank 0 hands to the ranks that it starts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankSettings:
    """What every rank needs."""

    model: str
    device: str
    accumulator: str | None
    teachers: dict[str, str]


@dataclass(frozen=True)
class FrontSettings:
    """What only rank 0 needs."""

    host: str
    port: int
    state_dir: str
    samplers: list[str]
    sampler_key: str | None
    sampler_admin_key: str | None
    token_budget: int | None
    keep_adapters: int
