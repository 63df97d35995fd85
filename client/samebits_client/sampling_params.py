"""How tokens are drawn, and when a rollout ends."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebits_client.v1 import types_pb2

NEUTRAL_EDITS: Mapping[str, Any] = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "min_new_tokens": 0,
}
"""The logit edits by SGLang's names, each with the value that changes nothing."""

EDIT_FORMS: Mapping[str, str] = {
    "frequency_penalty": "a number",
    "presence_penalty": "a number",
    "repetition_penalty": "a number",
    "logit_bias": "a mapping from integer token ids to numbers",
    "min_new_tokens": "a 32-bit integer",
}
"""What each edit's value must be, as an error says it."""

GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
"""The kinds of grammar, by SGLang's names."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings of one `SamplingClient.sample` call.

    The tokens that `top_k`, `top_p` and `min_p` keep are the sampling support. A rollout's logprobs are those of the
    distribution that was really drawn from: after the logit edits and the temperature, and renormalised over the
    support. The trainer scores those tokens under the same settings.

    The logit edits are the three penalties, `logit_bias` and `min_new_tokens`. They count only the tokens of the same
    rollout's output, and never its prompt's.

    Attributes:
        max_tokens: The most tokens to sample. By default a rollout may run to the end of the context.
        temperature: Divides the logits. 0 is greedy, and every logprob is then 0.
        top_k: Keeps this many of the likeliest tokens. -1 and 0 keep all.
        top_p: Keeps a token if the tokens ranked before it hold at most this share of the probability.
        min_p: Keeps a token if it is at least this share as likely as the likeliest.
        seed: The first sample's seed, from which the others' follow. By default each sample gets a random one.
        stop: A string, or a list of strings and token ids. A rollout ends with the token that completes one of them.
        ignore_eos: Goes on past the model's end tokens and the token ids in `stop`.
        record_kept_sets: Records each token's sampling support. The trainer then scores over the recorded support, so
            a token cannot fall outside it after an update.
        return_routed_experts: Records the experts that a mixture-of-experts model chose, for routing replay.
        frequency_penalty: Is subtracted from a token's logit for each time that the output has it. From -2 to 2.
        presence_penalty: Is subtracted from a token's logit if the output has it. From -2 to 2.
        repetition_penalty: Divides the logit of a token that the output has, or multiplies it if it is negative. From
            1e-6 to 2.
        logit_bias: A number to add to the logit of each of these token ids, after the penalties.
        min_new_tokens: Holds back the model's end tokens and the token ids in `stop` until the output is this long.
        suppressed_token_ids: The tokens that `min_new_tokens` held back, which training and replay need. The sampler
            fills this in, in each rollout's `sampling`. In a request it has no effect.
        json_schema: A JSON schema that the output must follow, as an object or as JSON text. This is a grammar, as the
            next three are, and a request may have one. Its rollouts record what it allowed in `allowed_tokens`.
        regex: A regular expression that the output must match.
        ebnf: A grammar in xgrammar's EBNF.
        structural_tag: One of xgrammar's structural tags, as an object or as JSON text.
    """

    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str | int] | None = None
    ignore_eos: bool = False
    record_kept_sets: bool = False
    return_routed_experts: bool = False
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    min_new_tokens: int = 0
    suppressed_token_ids: Sequence[int] = ()
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | Mapping[str, Any] | None = None

    @property
    def grammars(self) -> dict[str, str]:
        """The grammars that are set, as text, by name. A valid request has at most one."""
        texts = {}
        for name in GRAMMARS:
            value = getattr(self, name)
            if isinstance(value, Mapping):
                texts[name] = json.dumps(dict(value))
            elif isinstance(value, str | None):
                texts[name] = value or ""
            else:
                raise ValueError(f"{name} must be text or a JSON object, not {reprlib.repr(value)}")
        return {name: text for name, text in texts.items() if text}

    @property
    def edits(self) -> dict[str, Any]:
        """The logit edits that are set, by name. It is empty if the model's logits are used as they are."""
        values = {name: getattr(self, name) for name in NEUTRAL_EDITS}
        values["logit_bias"] = self.logit_bias or None
        return {name: value for name, value in values.items() if value != NEUTRAL_EDITS[name]}

    @property
    def counts_output(self) -> bool:
        """Whether an edit depends on the output so far, as all but `logit_bias` do."""
        return bool(self.edits.keys() - {"logit_bias"})

    @property
    def stop_strings(self) -> list[str]:
        """The strings in `stop`."""
        return [stop for stop in self._stops() if isinstance(stop, str)]

    @property
    def stop_token_ids(self) -> list[int]:
        """The token ids in `stop`."""
        return [stop for stop in self._stops() if not isinstance(stop, str)]

    def _stops(self) -> Sequence[str | int]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or ()

    def to_proto(self) -> types_pb2.SamplingMetadata:
        """Convert the settings that define the distribution, for the generated stubs.

        Returns:
            A protobuf message with the temperature, the three filters and the logit edits.

        Raises:
            ValueError: If an edit is of the wrong type.
        """
        message = types_pb2.SamplingMetadata(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            suppressed_token_ids=self.suppressed_token_ids,
        )
        for name, value in self.edits.items():
            try:
                message.MergeFrom(types_pb2.SamplingMetadata(**{name: value}))
            except (TypeError, ValueError, AttributeError):
                raise ValueError(f"{name} must be {EDIT_FORMS[name]}, not {reprlib.repr(value)}") from None
        return message

    @staticmethod
    def from_proto(m: types_pb2.SamplingMetadata, seed: int | None = None) -> "SamplingParams":
        """Read the settings that define a distribution, from the generated stubs.

        Args:
            m: The protobuf message. An empty one means temperature 1, no filter and no logit edit.
            seed: The seed, which travels beside that message.

        Returns:
            The settings, with defaults for all other fields.
        """
        return SamplingParams(
            temperature=m.temperature if m.HasField("temperature") else 1.0,
            top_k=m.top_k or -1,
            top_p=m.top_p if m.HasField("top_p") else 1.0,
            min_p=m.min_p,
            seed=seed,
            frequency_penalty=m.frequency_penalty,
            presence_penalty=m.presence_penalty,
            repetition_penalty=m.repetition_penalty if m.HasField("repetition_penalty") else 1.0,
            logit_bias=dict(sorted(m.logit_bias.items())) or None,
            min_new_tokens=m.min_new_tokens,
            suppressed_token_ids=tuple(m.suppressed_token_ids),
        )
