"""Rollouts: what a sampler drew, as records, as lines of a file, and as training data."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits_client import recent_rollouts
from samebits_client.chat_completions import rollout_lines
from samebits_client.data import (
    IGNORED,
    Datum,
    KeptSets,
    ModelInput,
    SampledSpan,
    TensorLike,
    as_array,
    hidden_states_from_proto,
    hidden_states_to_proto,
    kept_sets_from_proto,
    kept_sets_to_proto,
    token_list,
)
from samebits_client.experts import experts_from_proto, experts_to_json, experts_to_proto
from samebits_client.fingerprint import Fingerprint
from samebits_client.rollout_json import (
    EDITS_FORMAT_VERSION,
    ROLLOUT_FORMAT_VERSION,
    STEP_FIELD,
    TOP_LOGPROBS_FIELD,
    edits_to_json,
    json_logprob,
    rollout_fields,
    top_logprobs_to_json,
)
from samebits_client.rollout_json import JSON_MINUS_INFINITY as JSON_MINUS_INFINITY
from samebits_client.sampling_params import SamplingParams
from samebits_client.seeds import LARGEST_JSON_INTEGER as LARGEST_JSON_INTEGER
from samebits_client.seeds import SEED_HEX_FIELD as SEED_HEX_FIELD
from samebits_client.seeds import seed_fields
from samebits_client.token_masks import TokenMasks
from samebits_client.top_logprobs import TopLogprobs
from samebits_client.v1 import types_pb2

_CHECKED_FIRST_TOKENS = 16
_STOP_REASON_TO_PROTO = {
    None: types_pb2.STOP_REASON_UNSPECIFIED,
    "length": types_pb2.STOP_REASON_LENGTH,
    "stop": types_pb2.STOP_REASON_STOP,
}
_STOP_REASON_FROM_PROTO = {number: name for name, number in _STOP_REASON_TO_PROTO.items()}


@dataclass(frozen=True)
class Rollout:
    """One sampled continuation, with all that is needed to train on it or to replay it.

    Attributes:
        prompt_ids: The prompt's token ids.
        tokens: The sampled token ids. A token that ended the rollout is among them.
        logprobs: Each sampled token's float32 logprob, under the distribution that it was drawn from.
        sampling: That distribution's temperature, filters and logit edits, and the seed that was really used.
        fingerprint: The program that sampled, if that is known.
        adapter_digest: The adapter that sampled: empty for the base model, and None if that is not known.
        stop_reason: `"length"` if it reached the token limit, or `"stop"` after a stop token or a stop string.
        kept_sets: With `record_kept_sets`, each sampled token's sampling support. One of more than 4,096 tokens is
            empty here, and is in `large_kept_sets`.
        hidden_states: For head-only replay, the final hidden state that scored each token, `[tokens, hidden size]`.
        routed_experts: With `return_routed_experts`, the experts of the prompt and of each sampled token but the last,
            `[positions, layers, experts of a token]`.
        top_logprobs: With `topk_sample_logprobs`, the likeliest tokens at each sampled position, in the distribution
            that was drawn from.
        step: The optimizer step at which its adapter was published: 0 for the base model, and None if not known.
        allowed_tokens: Under a grammar, the tokens that it allowed in each sampled token's place.
        large_kept_sets: The sampling supports that are too large for `kept_sets`, if there are any.
    """

    prompt_ids: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[float] | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    fingerprint: Fingerprint | None = None
    adapter_digest: str | None = None
    stop_reason: str | None = None
    kept_sets: KeptSets | None = None
    hidden_states: TensorLike = field(default=None, compare=False, repr=False)
    routed_experts: TensorLike = field(default=None, compare=False, repr=False)
    top_logprobs: TopLogprobs | None = field(default=None, compare=False, repr=False)
    step: int | None = field(default=None, compare=False)
    allowed_tokens: TokenMasks | None = field(default=None, repr=False)
    large_kept_sets: TokenMasks | None = field(default=None, repr=False)

    def to_datum(self, advantage: float | Sequence[float] | None = None, **fields: TensorLike) -> Datum:
        """Make a datum that trains on the sampled tokens, under the settings that they were drawn with.

        Args:
            advantage: One number, a value for each sampled token, or a value for each position of the datum.
            **fields: Other fields of a `Datum`, such as `ref_logprobs`, each in one of those three forms.

        Returns:
            The datum, with the sampler's `logprobs`. The prompt's positions have target -100 and weight 0.

        Raises:
            ValueError: If the prompt is empty, or a field is unknown or has the wrong length.
        """
        return episode_to_datum([self], advantage, **fields)

    def to_json(self) -> dict[str, Any]:
        """Convert the rollout to a line of the file that `samebits verify` reads.

        Returns:
            An object for `json.dumps`. Its logprobs keep their bits.
        """
        sampling = self.sampling
        sampling_params = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            **edits_to_json(sampling),
        }
        if sampling.seed is not None:
            sampling_params["sampling_seed"] = sampling.seed
        line = {
            "version": EDITS_FORMAT_VERSION if sampling.edits or self.allowed_tokens else ROLLOUT_FORMAT_VERSION,
            "prompt_ids": list(self.prompt_ids),
            "output_ids": list(self.tokens),
            "logprobs": None if self.logprobs is None else [json_logprob(value) for value in self.logprobs],
            "sampling_params": sampling_params,
            **seed_fields(sampling.seed),
            "fingerprint": None if self.fingerprint is None else asdict(self.fingerprint),
            "adapter_digest": self.adapter_digest,
            "stop_reason": self.stop_reason,
            "kept_sets": self.kept_sets,
            "hidden_states": None if self.hidden_states is None else as_array(self.hidden_states).tolist(),
            "routed_experts": None if self.routed_experts is None else experts_to_json(self.routed_experts),
            TOP_LOGPROBS_FIELD: None if self.top_logprobs is None else top_logprobs_to_json(self.top_logprobs),
            STEP_FIELD: self.step,
            "allowed_tokens": self.allowed_tokens.to_json() if self.allowed_tokens else None,
            "large_kept_sets": self.large_kept_sets.to_json() if self.large_kept_sets else None,
        }
        return {name: value for name, value in line.items() if value is not None}

    @staticmethod
    def from_json(line: Mapping[str, Any] | str | bytes) -> "Rollout":
        """Read a rollout that `to_json` wrote.

        Args:
            line: A line of a rollouts file, as an object or as text.

        Returns:
            The rollout, with its logprobs' bits. A large seed is restored if a tool has rounded it.

        Raises:
            ValueError: If a field is missing or malformed, or the line is of a later format.
        """
        rollout = Rollout(**rollout_fields(json.loads(line) if isinstance(line, str | bytes) else line))
        remember(rollout)
        return rollout

    @staticmethod
    def from_chat_completion(response: object, choice: int | None = None) -> "Rollout":
        """Read a rollout from a response of the sampler's `/v1/chat/completions` or `/v1/completions`.

        The request needs the `extra_body` of `SamplingClient.get_openai_endpoint`.

        Args:
            response: The `openai` client's response, its dictionary or its JSON text. For a streamed one, the stream
                or a list of all its chunks.
            choice: The index of the choice to read, if there are several.

        Returns:
            The rollout, with every sampled token: also a stop string's, and those of reasoning and of tool calls.

        Raises:
            ValueError: If the response has no such choice, or no rollouts. The message says what the request lacked.
        """
        lines = rollout_lines(response)
        if choice is None and len(lines) > 1:
            raise ValueError(f"the response has {len(lines)} choices; pass choice=, or use all_from_chat_completion")
        if choice is not None and not 0 <= choice < len(lines):
            raise ValueError(f"choice is {choice}, but the response's choices run from 0 to {len(lines) - 1}")
        return Rollout.from_json(lines[choice or 0])

    @staticmethod
    def all_from_chat_completion(response: object) -> list["Rollout"]:
        """Read the rollout of every choice, for a request with `n` above 1.

        Args:
            response: As for `from_chat_completion`.

        Returns:
            The rollouts, in the order of the choices.

        Raises:
            ValueError: If the response has no rollouts. The message says what the request lacked.
        """
        return [Rollout.from_json(line) for line in rollout_lines(response)]

    def to_proto(self) -> types_pb2.Rollout:
        """Convert the rollout for the generated stubs.

        Returns:
            The protobuf message.
        """
        logprobs = None
        if self.logprobs is not None:
            logprobs = [math.nan if value is None else value for value in self.logprobs]  # JSON's null is a NaN
        return types_pb2.Rollout(
            prompt_ids=self.prompt_ids,
            output_ids=self.tokens,
            logprobs=logprobs,
            sampling=self.sampling.to_proto(),
            seed=self.sampling.seed,
            fingerprint=self.fingerprint.to_proto() if self.fingerprint else None,
            adapter_digest=self.adapter_digest,
            stop_reason=_STOP_REASON_TO_PROTO[self.stop_reason],
            kept_sets=kept_sets_to_proto(self.kept_sets),
            hidden_states=None if self.hidden_states is None else hidden_states_to_proto(as_array(self.hidden_states)),
            routed_experts=None if self.routed_experts is None else experts_to_proto(self.routed_experts),
            top_logprobs=self.top_logprobs.to_proto() if self.top_logprobs else None,
            step=self.step,
            allowed_tokens=self.allowed_tokens.to_proto() if self.allowed_tokens else None,
            large_kept_sets=self.large_kept_sets.to_proto() if self.large_kept_sets else None,
        )

    @staticmethod
    def from_proto(m: types_pb2.Rollout) -> "Rollout":
        """Read a rollout from the generated stubs.

        Args:
            m: The protobuf message.

        Returns:
            The rollout, with None for each field that the message lacks.

        Raises:
            ValueError: If its hidden states, experts or top logprobs do not fit their shape.
        """
        seed = m.seed if m.HasField("seed") else None
        return Rollout(
            prompt_ids=list(m.prompt_ids),
            tokens=list(m.output_ids),
            logprobs=list(m.logprobs) or None,
            sampling=SamplingParams.from_proto(m.sampling, seed=seed),
            fingerprint=Fingerprint.from_proto(m.fingerprint) if m.HasField("fingerprint") else None,
            adapter_digest=m.adapter_digest if m.HasField("adapter_digest") else None,
            stop_reason=_STOP_REASON_FROM_PROTO.get(m.stop_reason),
            kept_sets=kept_sets_from_proto(m.kept_sets) if m.HasField("kept_sets") else None,
            hidden_states=hidden_states_from_proto(m.hidden_states) if m.HasField("hidden_states") else None,
            routed_experts=experts_from_proto(m.routed_experts) if m.HasField("routed_experts") else None,
            top_logprobs=TopLogprobs.from_proto(m.top_logprobs) if m.HasField("top_logprobs") else None,
            step=m.step if m.HasField("step") else None,
            allowed_tokens=TokenMasks.from_proto(m.allowed_tokens) if m.HasField("allowed_tokens") else None,
            large_kept_sets=TokenMasks.from_proto(m.large_kept_sets) if m.HasField("large_kept_sets") else None,
        )


def remember(rollout: Rollout) -> None:
    """Note a rollout that this process has received, so that a datum which loses its settings gets a warning.

    Args:
        rollout: The rollout.
    """
    has_grammar = rollout.allowed_tokens is not None
    recent_rollouts.remember(rollout.tokens, rollout.logprobs, rollout.sampling, has_grammar=has_grammar)


def episode_to_datum(
    turns: Sequence[Rollout], advantage: float | Sequence[float] | None = None, **fields: TensorLike
) -> Datum:
    """Make one datum from the turns of a multi-turn episode.

    Only the sampled tokens are scored and count in the loss, each under the settings of its turn. A turn's penalties
    count only its own tokens, as they did in the sampler. The prompt and the observations get target -100 and weight 0.

    Args:
        turns: The episode's rollouts, in order. Each one's prompt is the previous prompt, then the previous sampled
            tokens, and then an observation.
        advantage: One number, a value for each sampled token, or a value for each position of the datum.
        **fields: Other fields of a `Datum`, such as `ref_logprobs`, each in one of those three forms.

    Returns:
        The datum, with the sampler's `logprobs`, and with its `routed_experts` if they were recorded.

    Raises:
        ValueError: If there is no turn, a prompt does not continue the turns before it, or a field is unknown or has
            the wrong length. For turns that do not continue each other, use `turns_to_datums`.
    """
    if not turns:
        raise ValueError("an episode needs at least one turn")
    for index, turn in enumerate(turns):
        check_turn(turn, index)
        if index > 0:
            _check_extends(turn, index, previous=turns[index - 1])
    if advantage is not None:
        fields = {"advantages": advantage, **fields}
    return joined_datum(turns, fields)


def joined_datum(turns: Sequence[Rollout], fields: Mapping[str, TensorLike]) -> Datum:
    """Make one datum from turns that are known to fit into one.

    Args:
        turns: In order. Each one's tokens but the last start the next one's prompt, which is longer than those.
        fields: As for `episode_to_datum`.

    Returns:
        The datum.

    Raises:
        ValueError: If a field is unknown or has the wrong length.
    """
    input_tokens = [*turns[-1].prompt_ids, *turns[-1].tokens][:-1]
    targets = np.full(len(input_tokens), IGNORED)
    is_sampled = np.zeros(len(input_tokens), dtype=bool)
    spans = []
    for turn in turns:
        if turn.tokens:
            span = _sampled_span(turn)
            targets[span.start : span.end] = token_list(as_array(turn.tokens), name="the sampled tokens")
            is_sampled[span.start : span.end] = True
            spans.append(span)

    given: dict[str, TensorLike] = {"weights": 1.0}
    if all(turn.logprobs is not None for turn in turns):
        given["logprobs"] = _sampled_logprobs(turns)
    given |= fields

    inputs = {"target_tokens": targets}
    for name, values in given.items():
        inputs[name] = _per_position(name, values, is_sampled)
    if "routed_experts" not in inputs and any(turn.routed_experts is not None for turn in turns):
        inputs["routed_experts"] = _episode_experts(turns)
    return Datum(ModelInput.from_ints(input_tokens), loss_fn_inputs=inputs, sampled_spans=spans)


def check_turn(turn: Rollout, index: int) -> None:
    """Check that a rollout can be trained on.

    Args:
        turn: The rollout.
        index: Its place among the turns, which an error names.

    Raises:
        TypeError: If it is no rollout.
        ValueError: If its prompt is empty, or its tokens and logprobs are not equally many.
    """
    if not hasattr(turn, "prompt_ids"):
        raise TypeError(f"turn {index} is a {type(turn).__name__}; make a Rollout of it, as from_chat_completion does")
    if not turn.prompt_ids:
        raise ValueError(f"turn {index}: its prompt must be non-empty")
    if turn.logprobs is not None and len(turn.logprobs) != len(turn.tokens):
        raise ValueError(f"turn {index}: {len(turn.tokens)} tokens have {len(turn.logprobs)} logprobs")


def _check_extends(turn: Rollout, index: int, previous: Rollout) -> None:
    history = [*previous.prompt_ids, *previous.tokens]
    prompt = list(turn.prompt_ids)
    if prompt[: len(history)] == history:
        return
    position = 0
    while position < len(prompt) and prompt[position] == history[position]:
        position += 1
    found = f"has token {prompt[position]}" if position < len(prompt) else "has ended"
    part = "prompt" if position < len(previous.prompt_ids) else "sampled tokens"
    raise ValueError(
        f"turn {index}: its prompt does not extend turn {index - 1}. At position {position} it {found}, where turn "
        f"{index - 1} has token {history[position]} in its {part}. A chat template may have rendered the history anew. "
        "Use turns_to_datums, which takes any turns"
    )


def _sampled_span(turn: Rollout) -> SampledSpan:
    start = len(turn.prompt_ids) - 1  # the prompt's last position predicts the first sampled token
    return SampledSpan(
        start=start,
        end=start + len(turn.tokens),
        sampling=turn.sampling,
        kept_sets=turn.kept_sets,
        adapter_digest=turn.adapter_digest,
        fingerprint=turn.fingerprint,
        top_logprobs=turn.top_logprobs,
        step=turn.step,
        allowed_tokens=turn.allowed_tokens,
        large_kept_sets=turn.large_kept_sets,
        first_tokens=tuple(turn.tokens[:_CHECKED_FIRST_TOKENS]) if turn.sampling.counts_output else (),
    )


def _sampled_logprobs(turns: Sequence[Rollout]) -> list[float]:
    logprobs: list[float] = []
    for turn in turns:
        logprobs.extend(turn.logprobs or ())
    return logprobs


def _per_position(name: str, values: TensorLike, is_sampled: NDArray[np.bool_]) -> NDArray[Any]:
    """Spread one number, or a value for each sampled token, over the datum's positions. The others get 0."""
    array = as_array(values)
    positions = len(is_sampled)
    if array.ndim > 0:
        if len(array) == positions:
            return array
        sampled_tokens = is_sampled.sum()
        if len(array) != sampled_tokens:
            raise ValueError(
                f"{name} has {len(array)} values for {sampled_tokens} sampled tokens in {positions} positions"
            )
    spread = np.zeros((positions, *array.shape[1:]), dtype=np.float32)
    spread[is_sampled] = array
    return spread


def _episode_experts(turns: Sequence[Rollout]) -> NDArray[Any]:
    """Return each position's experts, from the first turn that ran that position."""
    parts = []
    positions_covered = 0
    for index, turn in enumerate(turns):
        positions = len(turn.prompt_ids) + len(turn.tokens) - 1
        if turn.routed_experts is None or len(turn.routed_experts) != positions:
            found = "no" if turn.routed_experts is None else f"{len(turn.routed_experts)} rows of"
            raise ValueError(f"turn {index}: its {positions} input tokens have {found} routed_experts")
        parts.append(turn.routed_experts[positions_covered:])
        positions_covered = positions
    return np.concatenate(parts)
