"""Checks of token data that both services make. Each error names its field and the first bad index."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from samebits.errors import InvalidInputError
from samebits_client import Rollout, SamplingParams, TokenMasks
from samebits_client.token_masks import NO_MASK, expand_bitmask

if TYPE_CHECKING:
    from samebits.head.sampling import Sampling


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put the subject, such as "datum 3", in front of an input error."""
    try:
        yield
    except InvalidInputError as error:
        raise type(error)(f"{subject}: {error}") from error


def token_ids(field: str, values: ArrayLike, vocabulary: int, also: int | None = None) -> NDArray[np.int64]:
    """Return the ids as an array, after checking that each is in the vocabulary or equals `also`."""
    ids = np.array(values, dtype=np.int64)
    is_outside = (ids < 0) | (ids >= vocabulary)
    bad_indices = np.flatnonzero(is_outside & (ids != also))
    if bad_indices.size:
        index = bad_indices[0]
        raise InvalidInputError(f"{field}[{index}] is {ids[index]}, outside the vocabulary of {vocabulary} tokens")
    return ids


def finite(field: str, values: ArrayLike) -> NDArray[np.float32]:
    """Return the values as a float32 array, after checking that each is finite in that type."""
    with np.errstate(over="ignore"):  # a value that is too large becomes infinite, and is refused below
        array = np.array(values, dtype=np.float32)
    bad_indices = np.flatnonzero(~np.isfinite(array))
    if bad_indices.size:
        index = bad_indices[0]
        raise InvalidInputError(f"{field}[{index}] is {array[index]}; it must be a finite float32")
    return array


def length(field: str, count: int, least: int, context: int) -> None:
    """Check that a sequence of `count` tokens has at least `least`, and fits the context."""
    if count < least:
        raise InvalidInputError(f"{field} has {count} tokens; it needs at least {least}")
    if count > context:
        raise InvalidInputError(f"{field} has {count} tokens, more than the context length of {context}")


def sampling(params: SamplingParams) -> "Sampling":
    """Return the temperature and the filters as the head takes them, after checking their ranges."""
    from samebits.head.sampling import Sampling  # it brings torch, and every command imports this module

    return Sampling.normalised(
        temperature=params.temperature, top_k=params.top_k, top_p=params.top_p, min_p=params.min_p
    )


def recorded_edits(params: SamplingParams, vocabulary: int) -> None:
    """Check the logit edits that a rollout was sampled with."""
    from samebits.head.sampling import check_recorded_edits  # it brings torch too

    check_recorded_edits(params, vocabulary)


def token_masks(field: str, record: TokenMasks, *, tokens: int, vocabulary: int) -> None:
    """Check a record of a set for each of so many `tokens`. No set may be empty, since a token was drawn from it."""
    if len(record.indices) != tokens:
        raise InvalidInputError(f"{field} has {len(record.indices)} indices, for {tokens} sampled tokens")
    if len(record.masks) > tokens:
        raise InvalidInputError(f"{field} has {len(record.masks)} masks, more than its {tokens} sampled tokens")
    for position, index in enumerate(record.indices):
        if not NO_MASK <= index < len(record.masks):
            raise InvalidInputError(f"{field}.indices[{position}] is {index}, but there are {len(record.masks)} masks")
    for index, mask in enumerate(record.masks):
        try:
            is_empty = not expand_bitmask(mask, vocabulary).any()
        except ValueError as error:
            raise InvalidInputError(f"{field}.masks[{index}] is malformed: {error}") from None
        if is_empty:
            raise InvalidInputError(f"{field}.masks[{index}] has no token")


def allowed_tokens(record: TokenMasks | None, params: SamplingParams, *, tokens: int, vocabulary: int) -> None:
    """Check the record of what a grammar allowed. Settings that name a grammar need one."""
    if record is None:
        if params.grammars and tokens:
            raise InvalidInputError(f"{min(params.grammars)} needs allowed_tokens, the record of what it allowed")
        return
    if params.min_new_tokens:
        raise InvalidInputError("allowed_tokens cannot be combined with min_new_tokens, as no sampler does that")
    token_masks("allowed_tokens", record, tokens=tokens, vocabulary=vocabulary)


def hidden_states(record: Rollout, width: int) -> None:
    """Check that a rollout has the finite `[sampled tokens, width]` hidden states that head-only replay needs."""
    if not record.tokens:
        return
    needed = f"head-only replay needs {len(record.tokens)} rows of {width}"
    if record.hidden_states is None:
        raise InvalidInputError(f"hidden_states is missing; {needed}")
    shape = list(np.shape(record.hidden_states))
    if shape != [len(record.tokens), width]:
        raise InvalidInputError(f"hidden_states has shape {shape}; {needed}")
    finite("hidden_states", np.ravel(record.hidden_states))


def rollout(record: Rollout, vocabulary: int, context: int) -> None:
    """Check that a model with this vocabulary and context length could have sampled the rollout."""
    prompt_length = len(record.prompt_ids)
    output_length = len(record.tokens)
    length("prompt_ids", prompt_length, least=1, context=context)
    # The last sampled token is never an input, so it needs no place in the context.
    length("prompt_ids with output_ids", prompt_length + output_length, least=1, context=context + 1)
    token_ids("prompt_ids", record.prompt_ids, vocabulary)
    token_ids("output_ids", record.tokens, vocabulary)
    sampling(record.sampling)
    recorded_edits(record.sampling, vocabulary)
    allowed_tokens(record.allowed_tokens, record.sampling, tokens=output_length, vocabulary=vocabulary)
    if record.logprobs is None:
        return
    if len(record.logprobs) != output_length:
        raise InvalidInputError(
            f"output_ids has {output_length} tokens, but logprobs has {len(record.logprobs)} values"
        )
    # -inf is a real logprob: that of a token outside the sampling support.
    finite("logprobs", [0 if value == -np.inf else value for value in record.logprobs])
