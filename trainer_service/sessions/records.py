"""The plain records that `Trainer` takes and returns.

A front end only fills them in. `Trainer` checks every value, so all front ends refuse the same input in the same words.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from samebits_client import Fingerprint, Rollout, SamplingParams, TokenMasks, TopLogprobs
from trainer_service.parameters.config import DEFAULT_ALPHA, SessionConfig
from trainer_service.sessions.details import SessionDetails

MAX_SAMPLES = 1024  # of one prompt
MAX_TOKENS_PER_POSITION = 256  # of a datum's targets, and of top logprobs

# Per-token values, in whatever form a front end has them without a copy.
Integers = Sequence[int] | NDArray[np.integer]
Floats = Sequence[float] | NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Call:
    """Addresses a call to a session, which runs one call at a time in order of arrival."""

    session_id: str
    call_id: str = ""  # a call that repeats a recent id gets that call's answer, and is not applied again
    after: str = ""  # run only once the call with this id has ended, even if that one arrives later
    before: Sequence[str] = ()  # for a retry: refuse it if it was not applied and one of these later calls was
    incarnation: str = ""  # `SessionInfo.incarnation`: refuse the call if the trainer has restarted since


@dataclass(frozen=True, kw_only=True)
class SessionSettings:
    """What a caller chooses for a new session. `SessionConfig` says what each setting means."""

    rank: int = 0
    alpha: float = DEFAULT_ALPHA
    rank_stabilised: bool = False
    target_modules: Sequence[str] = ()
    frozen_module_patterns: Sequence[str] = ()
    seed: int | None = None  # None draws one
    value_head: bool = False
    token_mean: bool = True
    dropout: float = 0.0  # anything but 0 is refused
    components: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class NewSession:
    """Asks for a session: a fresh one, or one that starts from an adapter or from a checkpoint."""

    settings: SessionSettings = field(default_factory=SessionSettings)
    adapter_digest: str = ""  # the adapter's ranks, scales and target modules override the settings
    checkpoint_path: str | None = None  # the checkpoint's config overrides all settings
    with_optimizer: bool = False  # also take the checkpoint's optimizer state and step
    idempotency_key: str = ""  # repeating an open session's key gives that session, even after a restart
    details: SessionDetails = field(default_factory=SessionDetails)
    # For a front end whose protocol fixes these:
    session_id: str = ""  # the id to give it, in place of a random one
    summed: bool = False  # a step never divides the gradient, whatever the settings or the checkpoint say


@dataclass(frozen=True, kw_only=True)
class SessionInfo:
    """A session at one moment."""

    session_id: str
    config: SessionConfig
    step: int
    interrupted: bool  # the trainer restarted, and the session takes no calls until it is resumed
    incarnation: str  # changes when the trainer restarts
    details: SessionDetails
    last_used: float  # in seconds since 1970


@dataclass(frozen=True, kw_only=True)
class RecordedSupport:
    """The sampling support of each target of a span, as the sampler recorded it."""

    sizes: Integers  # 0 where it was not recorded, and is recomputed from the filters
    tokens: Integers  # the supports, end to end


@dataclass(frozen=True, kw_only=True)
class SampledSpan:
    """The targets [start, end) of a datum were drawn under `sampling`, and are scored under it."""

    start: int
    end: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    support: RecordedSupport | None = None
    adapter_digest: str | None = None  # the adapter that drew them: empty for the base model, None if not known
    fingerprint: Fingerprint | None = None  # the program that drew them, if it is known
    top_logprobs: TopLogprobs | None = None  # the sampler's likeliest tokens at each target
    step: int | None = None  # of the weights that drew them; None looks it up by the adapter
    allowed_tokens: TokenMasks | None = None  # what a grammar allowed at each target
    large_supports: TokenMasks | None = None  # the recorded sampling supports that are too large for `support`
    first_tokens: Integers = ()  # of the rollout's output, with which the span must begin


@dataclass(frozen=True, kw_only=True)
class HiddenStates:
    """A matrix [tokens, width] of little-endian bf16, which numpy has no dtype for."""

    width: int = 0
    bfloat16: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Datum:
    """One sequence. Index t of each field belongs to the row at input position t, which scores target t."""

    input_tokens: Integers
    target_tokens: Integers = ()  # a critic's datum needs none
    fields: Mapping[str, Floats] = field(default_factory=dict)  # by their names in `FLOAT_FIELDS`
    sampled_spans: Sequence[SampledSpan] = ()
    teacher_hidden_states: HiddenStates = field(default_factory=HiddenStates)
    routed_experts: NDArray[np.integer] | None = None  # [tokens, layers, k]
    targets_per_token: int = 0  # if it is k, the `MATRIX_FIELDS` are [tokens, k], row after row
    presumed_fresh: bool = True  # without spans: whether its logprobs count as the present weights', or as unknown


@dataclass(frozen=True, kw_only=True)
class Work:
    """Data, and the loss to compute on them. A large batch may come as several calls."""

    # It is read in the call's turn, outside the event loop, so a front end may convert its datums lazily.
    # It may be read more than once.
    data: Iterable[Datum]
    loss_fn: str
    loss_options: Mapping[str, object] = field(default_factory=dict)
    include_entropy: bool = False
    first_datum: int = 0  # how many datums the batch's earlier calls held
    more: bool = False  # more calls of this batch follow; the last one commits all of their gradient or none


@dataclass(frozen=True, kw_only=True)
class DatumOutput:
    """One datum's outputs. Each array is float32 [tokens], or None if it was not computed."""

    logprobs: NDArray[np.float32] | None = None  # [tokens, k] if the targets are
    state_values: NDArray[np.float32] | None = None
    entropy: NDArray[np.float32] | None = None
    staleness: int | None = None  # how many optimizer steps old its oldest sampled token is, if that is known


@dataclass(frozen=True, kw_only=True)
class WorkResult:
    """The answer to a forward or a forward-backward call."""

    outputs: Sequence[DatumOutput]
    metrics: Mapping[str, float]  # of the whole batch so far
    program_mismatch: str  # empty, unless another base model or arithmetic sampled one of the datums


@dataclass(frozen=True, kw_only=True)
class Published:
    """An adapter that the samplers serve."""

    adapter_digest: str
    path: str  # empty unless the export has a name
    step: int


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """Asks for continuations of one prompt."""

    prompt_ids: Sequence[int]
    num_samples: int = 1
    params: SamplingParams = field(default_factory=SamplingParams)
    adapter_digest: str = ""  # empty for the base model
    include_prompt_logprobs: bool = False
    topk_prompt_logprobs: int = 0  # how many likeliest tokens to return at each prompt position
    topk_sample_logprobs: int = 0  # and at each sampled position
    scored_prompt_tokens: int | None = None  # score only so many at the prompt's end; None for all but the first


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The continuations of one prompt."""

    rollouts: Sequence[Rollout]
    prompt_logprobs: Sequence[float]  # of each scored prompt token, if they were asked for
    topk_prompt_logprobs: TopLogprobs | None  # a row for each of those
    cached_tokens: int  # prompt tokens that came from the sampler's prefix cache, over all samples
    least_cached_tokens: int  # the same, of the sample that had the fewest


@dataclass(frozen=True, kw_only=True)
class ScoredSequence:
    """One entry for each token of a sequence after the first."""

    logprobs: NDArray[np.float32]
    hidden_states: HiddenStates | None
