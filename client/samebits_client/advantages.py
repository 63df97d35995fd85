"""Advantages from a critic, and how good the critic is."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits_client.data import as_array


def compute_skip_observation_gae(
    rewards: Any, values: Any, action_mask: Any, gamma: float = 1.0, lam: float = 1.0, bootstrap_value: float = 0.0
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Advantages and returns for each position, by GAE over the action positions alone.

    Observation positions get 0. A reward on one is credited to the action before it. `bootstrap_value` is the value
    after the last action.
    """
    rewards, values, mask = (as_array(x).astype(np.float64) for x in (rewards, values, action_mask))
    if rewards.ndim != 1 or not rewards.shape == values.shape == mask.shape:
        raise ValueError(
            "rewards, values and action_mask must be flat and equally long,"
            f" not {rewards.shape}, {values.shape} and {mask.shape}"
        )
    actions = np.flatnonzero(mask)
    for name, checked in {"rewards": rewards, "values": values[actions], "bootstrap_value": bootstrap_value}.items():
        if not np.isfinite(checked).all():
            raise ValueError(f"{name} must be finite")
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"gamma and lam must be in [0, 1], not {gamma} and {lam}")
    if (early := np.flatnonzero(rewards[: actions[0] if len(actions) else None])).size:
        raise ValueError(f"the reward at position {early[0]} has no action before it to be credited to")
    advantages, returns = np.zeros_like(rewards), np.zeros_like(rewards)
    end, next_value, next_advantage = len(rewards), bootstrap_value, 0.0
    for t in actions[::-1]:
        advantages[t] = rewards[t:end].sum() + gamma * next_value - values[t] + gamma * lam * next_advantage
        returns[t] = advantages[t] + values[t]
        end, next_value, next_advantage = t, values[t], advantages[t]
    return advantages, returns


def explained_variance(*metrics: Mapping[str, float]) -> float:
    """1 - Var(R - V) / Var(R), from the metrics of one or more `value_loss` calls. NaN if R is constant."""
    if not metrics or any("return:sum" not in m for m in metrics):
        raise ValueError("explained_variance takes the metrics of value_loss calls")
    count = sum(m["return:count"] for m in metrics)
    if not count:
        return math.nan
    value, target, square, error = (
        sum(m[f"{name}:sum"] for m in metrics) / count
        for name in ("value", "return", "return_squared", "squared_error")
    )
    variance = square - target**2
    if variance <= 1e-13 * square:  # what rounding leaves of a zero
        return math.nan
    return 1 - (error - (target - value) ** 2) / variance
