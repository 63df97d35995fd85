"""What is remembered of each sampled sequence, so that a datum can cite it by its id.

Our own SDK's rollouts carry their settings. Tinker's carry only an id, and the server has to know the rest.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from cachetools import TTLCache
from numpy.typing import NDArray

from samebits.errors import InvalidInputError, NotFoundError
from samebits_client import Fingerprint, Rollout, SamplingParams, TokenMasks, TopLogprobs
from trainer_service.sessions.records import RecordedSupport, SampledSpan

_KEPT_SECONDS = 24 * 3600  # since its last use, as on Tinker
_OVERHEAD_BYTES = 1500  # about what a sequence's Python objects take


@dataclass(frozen=True, kw_only=True)
class SampledSequence:
    """A rollout without its prompt, in arrays."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    sampling: SamplingParams
    adapter_digest: str | None
    fingerprint: Fingerprint | None
    step: int | None
    top_logprobs: TopLogprobs | None  # if it was sampled with `record_stability_info`
    support_sizes: NDArray[np.int32] | None  # [tokens], if it was also sampled with a filter
    support_tokens: NDArray[np.int32]
    large_supports: TokenMasks | None

    @staticmethod
    def of(rollout: Rollout, *, with_top_logprobs: bool) -> "SampledSequence":
        supports = rollout.kept_sets
        return SampledSequence(
            tokens=np.array(rollout.tokens, dtype=np.int32),
            logprobs=np.array(rollout.logprobs, dtype=np.float32),
            sampling=rollout.sampling,
            adapter_digest=rollout.adapter_digest,
            fingerprint=rollout.fingerprint,
            step=rollout.step,
            top_logprobs=rollout.top_logprobs if with_top_logprobs else None,
            support_sizes=None if supports is None else np.array([len(each) for each in supports], dtype=np.int32),
            support_tokens=np.fromiter(chain.from_iterable(supports or ()), dtype=np.int32),
            large_supports=rollout.large_kept_sets,
        )

    @property
    def size(self) -> int:
        """Its memory, in bytes."""
        top = self.top_logprobs
        top_bytes = top.tokens.nbytes + top.logprobs.nbytes if top else 0
        per_token_bytes = 3 * self.tokens.nbytes  # with their logprobs, and their supports' sizes
        mask_bytes = sum(len(mask) for mask in self.large_supports.masks) if self.large_supports else 0
        return _OVERHEAD_BYTES + per_token_bytes + self.support_tokens.nbytes + mask_bytes + top_bytes

    def span(self, targets: NDArray[np.integer], *, start: int, offset: int) -> SampledSpan:
        """Return the span of a datum's `targets`, from its position `start`, which are these tokens from `offset`."""
        cited = slice(offset, offset + len(targets))
        if not 0 <= cited.start <= cited.stop <= len(self.tokens):
            raise InvalidInputError(f"it cites tokens [{cited.start}, {cited.stop}) of only {len(self.tokens)} sampled")
        differing = np.flatnonzero(self.tokens[cited] != targets)
        if len(differing):
            index = differing[0]
            raise InvalidInputError(
                f"target_tokens[{start + index}] is {targets[index]}, but the sampled token that it cites is"
                f" {self.tokens[offset + index]}"
            )
        return SampledSpan(
            start=start,
            end=start + len(targets),
            sampling=self.sampling,
            support=self._support(cited),
            adapter_digest=self.adapter_digest,
            fingerprint=self.fingerprint,
            top_logprobs=self.top_logprobs[cited] if self.top_logprobs else None,
            step=self.step,
            large_supports=self.large_supports[cited] if self.large_supports else None,
        )

    def _support(self, cited: slice) -> RecordedSupport | None:
        if self.support_sizes is None:
            return None
        sizes = self.support_sizes[cited]
        first = self.support_sizes[: cited.start].sum()
        return RecordedSupport(sizes=sizes, tokens=self.support_tokens[first : first + sizes.sum()])


class Sequences:
    """An owner's most recently used sequences, within so many MiB."""

    def __init__(self, mib: int) -> None:
        self._mib = mib
        self._by_id: TTLCache[str, SampledSequence] = TTLCache(
            maxsize=mib << 20, ttl=_KEPT_SECONDS, getsizeof=lambda sequence: sequence.size
        )

    def remember(self, sequence_id: str, sequence: SampledSequence) -> None:
        if sequence.size <= self._by_id.maxsize:
            self._by_id[sequence_id] = sequence

    def use(self, sequence_id: str) -> SampledSequence:
        """Return a sequence, whose day begins again."""
        sequence = self._by_id.get(sequence_id)
        if sequence is None:
            raise NotFoundError(
                f"a datum cites the sequence '{sequence_id}', which has expired or was never sampled here. Each is"
                f" remembered for a day, within {self._mib} MiB (--tinker-memory-mib), and until the trainer restarts."
                " Sample again"
            )
        self.remember(sequence_id, sequence)
        return sequence
