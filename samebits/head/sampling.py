"""A request's sampling settings, normalised once, so that the sampler, the trainer and replay read them alike."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from samebits.errors import InvalidInputError, UnsupportedError
from samebits_client import SamplingParams

NO_TOP_K = 1 << 30
GREEDY_BELOW = 1e-6  # SGLang's threshold for the temperature
_FLOAT32_MAX = float.fromhex("0x1.fffffep127")

# SGLang's ranges, but for the lowest repetition penalty: it takes any above 0, by which a logit could overflow.
_EDIT_RANGES: Mapping[str, tuple[float, float]] = {
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 2),
    "min_new_tokens": (0, 2**31 - 1),
}
_LARGEST_BIAS = 1e30

# SGLang's sampling parameters that the head has no rule for, each with the value that changes nothing.
UNMODELLED: Mapping[str, int | None] = {
    "beam_width": 1,
    "watermark": None,
}


def refuse_unmodelled(parameter: Callable[[str], object]) -> None:
    """Refuse a request that sets an `UNMODELLED` parameter. `parameter` gives its value for a name, or None."""
    for name, neutral in UNMODELLED.items():
        value = parameter(name)
        if value and value != neutral:
            raise UnsupportedError(f"{name} changes the distribution in a way that replay cannot model")


def _check_in_vocabulary(name: str, tokens: Iterable[int], vocabulary: int) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise InvalidInputError(f"{name} has the token {token}, outside the vocabulary of {vocabulary} tokens")


def check_edits(params: SamplingParams, vocabulary: int) -> None:
    """Check the ranges of a request's logit edits."""
    for name, (lowest, highest) in _EDIT_RANGES.items():
        value = getattr(params, name)
        if not lowest <= value <= highest:
            raise InvalidInputError(f"{name} must be in [{lowest}, {highest}], not {value}")
    bias = params.logit_bias or {}
    _check_in_vocabulary("logit_bias", bias, vocabulary)
    for token, value in bias.items():
        if not abs(value) <= _LARGEST_BIAS:
            raise InvalidInputError(f"logit_bias[{token}] must be in [{-_LARGEST_BIAS}, {_LARGEST_BIAS}], not {value}")


def check_recorded_edits(params: SamplingParams, vocabulary: int) -> None:
    """Check the logit edits of a rollout, which must also say which tokens `min_new_tokens` held back."""
    check_edits(params, vocabulary)
    suppressed = params.suppressed_token_ids
    _check_in_vocabulary("suppressed_token_ids", suppressed, vocabulary)
    if not params.min_new_tokens:
        return
    if not suppressed:
        raise InvalidInputError(
            "min_new_tokens needs suppressed_token_ids, the stop tokens that it held back. The sampler reports them "
            "in each rollout's settings, so use those and not the request's"
        )
    if len(set(suppressed)) == vocabulary:
        raise InvalidInputError("min_new_tokens holds back every token of the vocabulary, since all are stop tokens")


@dataclass(frozen=True)
class Sampling:
    """One request's settings. The three filters act jointly, with no renormalising between them."""

    temperature: float = 1.0
    top_k: int = NO_TOP_K
    top_p: float = 1.0
    min_p: float = 0.0

    @staticmethod
    def normalised(
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
    ) -> "Sampling":
        """Check the settings, and apply the defaults and SGLang's conventions. Greedy is top-k 1 at temperature 1."""
        temperature = 1.0 if temperature is None else temperature
        top_p = 1.0 if top_p is None else top_p
        min_p = min_p or 0.0
        if not 0 <= temperature <= _FLOAT32_MAX:
            raise InvalidInputError(f"temperature must be finite and at least 0, not {temperature}")
        if not 0 < top_p <= 1:
            raise InvalidInputError(f"top_p must be in (0, 1], not {top_p}")
        if not 0 <= min_p <= 1:
            raise InvalidInputError(f"min_p must be in [0, 1], not {min_p}")
        if top_k is not None and top_k < -1:
            raise InvalidInputError(f"top_k must be positive, or -1 or 0 for none, not {top_k}")

        if temperature < GREEDY_BELOW:
            return Sampling(temperature=1.0, top_k=1, top_p=top_p, min_p=min_p)
        top_k = min(top_k, NO_TOP_K) if top_k is not None and top_k > 0 else NO_TOP_K
        return Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)

    @property
    def greedy(self) -> bool:
        return self.top_k == 1

    @property
    def row(self) -> tuple[float, float, float, float]:
        """The settings as a row of the float64 table that `head.row_sampling` takes."""
        return self.temperature, self.top_k, self.top_p, self.min_p
