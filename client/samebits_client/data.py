"""Training data. A `Datum` is one sequence of tokens, with the per-token fields that a loss reads."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from samebits_client.experts import experts_to_proto
from samebits_client.fingerprint import Fingerprint
from samebits_client.sampling_params import SamplingParams
from samebits_client.token_masks import TokenMasks
from samebits_client.top_logprobs import IGNORED as IGNORED  # as a target, it is neither scored nor counted
from samebits_client.top_logprobs import TopLogprobs
from samebits_client.v1 import trainer_pb2, types_pb2

FLOAT_FIELDS = (
    "weights",
    "logprobs",
    "advantages",
    "returns",
    "old_values",
    "ref_logprobs",
    "teacher_logprobs",
    "logprob_gradients",
    "sequence_ratio_mask",
)
MATRIX_FIELDS = ("target_tokens", "weights", "logprob_gradients")  # [tokens, k] in top-k distillation
FIELDS = ("target_tokens", *FLOAT_FIELDS, "teacher_hidden_states", "routed_experts")
_FIELD_DIMENSIONS = {"teacher_hidden_states": 2, "routed_experts": 3}  # all other fields have one
_BFLOAT16_NAN = 0x7FC0

KeptSets = Sequence[Sequence[int]]
"""The sampling support of each sampled token, as token ids. An empty one is not recorded here."""

TensorLike: TypeAlias = Any
"""A number, a list, an iterator, a numpy array, a torch tensor or `TensorData`. The SDK cannot name torch's type."""


@dataclass(frozen=True)
class ModelInput:
    """The token ids that a model reads: a prompt, or a datum's input.

    Attributes:
        tokens: The ids.
    """

    tokens: tuple[int, ...]

    @staticmethod
    def from_ints(tokens: Iterable[int]) -> "ModelInput":
        """Make an input from token ids.

        Args:
            tokens: The ids, as a list, an iterator, or a flat array or tensor.

        Returns:
            The input.

        Raises:
            ValueError: If the ids are not a flat sequence of 32-bit integers.
        """
        ids = token_list(as_array(tokens), name="the model input")
        return ModelInput(tuple(ids))

    def to_ints(self) -> list[int]:
        """Give the token ids.

        Returns:
            The ids, as a new list.
        """
        return list(self.tokens)

    @property
    def length(self) -> int:
        """The number of tokens."""
        return len(self.tokens)


class TensorData:
    """An array of per-token values, in a datum or in a call's outputs. `numpy.asarray` and `len` take it as it is.

    Args:
        data: The values, as a list, a numpy array or a torch tensor. They are copied.
        dtype: A numpy type to convert them to, such as `"float32"` or `"int64"`.
        shape: A shape to give them, if `data` is flat.
    """

    def __init__(self, data: TensorLike, dtype: str | None = None, shape: Sequence[int] | None = None) -> None:
        array = as_array(data)
        if dtype is not None:
            array = array.astype(dtype)
        if shape is not None:
            array = array.reshape(shape)
        self._array = array

    @staticmethod
    def from_numpy(array: TensorLike) -> "TensorData":
        """Copy a numpy array.

        Args:
            array: The values.

        Returns:
            The same values, with the same shape and type.
        """
        return TensorData(array)

    @staticmethod
    def from_torch(array: TensorLike) -> "TensorData":
        """Copy a torch tensor from any device, without its gradient.

        Args:
            array: The values.

        Returns:
            The same values, with the same shape. Floating-point types become float32.
        """
        return TensorData(array)

    def to_numpy(self) -> NDArray[Any]:
        """Give the values to numpy.

        Returns:
            The array itself, not a copy.
        """
        return self._array

    def to_torch(self) -> Any:
        """Give the values to torch, which must be installed.

        Returns:
            A new `torch.Tensor`.
        """
        torch = importlib.import_module("torch")
        return torch.tensor(self._array)

    def tolist(self) -> list[Any]:
        """Give the values as Python numbers. A float32 keeps its bits.

        Returns:
            A list, nested as the array's shape is.
        """
        return self._array.tolist()

    @property
    def data(self) -> list[Any]:
        """The values, as a flat list."""
        return self._array.ravel().tolist()

    @property
    def shape(self) -> list[int]:
        """The size of each dimension."""
        return list(self._array.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:  # noqa: FBT001
        return np.array(self._array, dtype)

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        return f"TensorData({self._array!r})"


def as_array(values: TensorLike) -> NDArray[Any]:
    """Copy values into a numpy array.

    Args:
        values: A number, a list, an iterator, a numpy array, a torch tensor or `TensorData`.

    Returns:
        The array. A floating-point torch tensor becomes float32, since numpy has no bfloat16.
    """
    is_torch_tensor = hasattr(values, "detach")
    if is_torch_tensor:
        tensor = values.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.float()
        return np.array(tensor.numpy())
    is_iterator = not hasattr(values, "__len__") and not np.isscalar(values)
    return np.array(list(values) if is_iterator else values)


def token_list(array: NDArray[Any], name: str) -> list[int]:
    """Check that an array can hold token ids.

    Args:
        array: The ids, `[tokens]`.
        name: What an error calls the array.

    Returns:
        The ids, as a list.

    Raises:
        ValueError: If the array is not flat, or holds anything but 32-bit integers.
    """
    if array.ndim != 1 or not _holds_int32(array):
        raise ValueError(f"{name} must be a flat list of 32-bit integer token ids")
    return array.tolist()


def _holds_int32(array: NDArray[Any]) -> bool:
    if not array.size:
        return True  # numpy gives an empty list a floating-point type
    return array.dtype.kind in "iu" and abs(array).max() < 2**31


@dataclass(frozen=True)
class SampledSpan:
    """A run of a datum's targets that a sampler drew. `Rollout.to_datum` and `episode_to_datum` make these.

    Attributes:
        start: The index of its first target.
        end: The index after its last target.
        sampling: The temperature, filters and logit edits that its targets were drawn under, and are scored under.
            Penalties and `min_new_tokens` count from `start`, which must then be the rollout's first sampled token.
        kept_sets: The recorded sampling support of each of its targets, which takes the filters' place.
        adapter_digest: The adapter that drew them: empty for the base model, and None if that is not known. The
            trainer tells stale tokens from fresh ones by it.
        fingerprint: The program that drew them, if that is known.
        top_logprobs: The sampler's likeliest tokens at each of its targets, which `"score_centering"` needs.
        step: The optimizer step of the weights that drew them. By default the trainer looks it up by the adapter.
        allowed_tokens: The tokens that a grammar allowed at each of its targets. All others are masked.
        large_kept_sets: The recorded sampling supports that are too large for `kept_sets`.
        first_tokens: Some of the rollout's first sampled tokens. The trainer refuses the span if it does not begin with
            them. `to_datum` sets this if the rollout has a penalty or `min_new_tokens`.
    """

    start: int
    end: int
    sampling: SamplingParams
    kept_sets: KeptSets | None = None
    adapter_digest: str | None = None
    fingerprint: Fingerprint | None = None
    top_logprobs: TopLogprobs | None = field(default=None, compare=False, repr=False)
    step: int | None = None
    allowed_tokens: TokenMasks | None = field(default=None, repr=False)
    large_kept_sets: TokenMasks | None = field(default=None, repr=False)
    first_tokens: Sequence[int] = field(default=(), compare=False)


@dataclass(frozen=True, init=False)
class Datum:
    """One training sequence. Index t of each field belongs to input position t, which predicts `target_tokens[t]`.

    Each field has an entry for every input token. A loss reads only the fields that it needs.

    | Field | Meaning |
    |---|---|
    | `target_tokens` | The token to score, or -100 for a position that is neither scored nor counted |
    | `weights` | Multiplies the token's term; 1 by default. A token with weight 0 is scored but does not count. |
    | `logprobs` | The sampler's logprobs, for importance ratios |
    | `advantages` | For the policy-gradient losses |
    | `returns`, `old_values` | A critic's targets, and its earlier predictions for a clipped value loss |
    | `ref_logprobs`, `teacher_logprobs` | A reference model's or a teacher's logprobs, at temperature 1, unfiltered |
    | `teacher_hidden_states` | `[tokens, hidden size]`, for distillation over the whole vocabulary |
    | `logprob_gradients` | For the loss `"custom"`: the derivative of your loss by each logprob |
    | `sequence_ratio_mask` | For `"gspo"`: 1 for the tokens that the sequence's ratio is over; by default the sampled |
    | `routed_experts` | `[tokens, layers, experts of a token]`, used in place of the router's own choice |

    For top-k distillation, `target_tokens` and `weights` may be `[tokens, k]`. The logprobs then have that shape too.

    Args:
        model_input: The input tokens.
        loss_fn_inputs: The fields above, by name, as lists, numpy arrays, torch tensors or `TensorData`.
        sampled_spans: The runs of targets that a sampler drew, in order. All other targets are scored at
            temperature 1, unfiltered.

    Raises:
        ValueError: If a field's name is unknown.
    """

    model_input: ModelInput
    loss_fn_inputs: dict[str, TensorData]
    sampled_spans: Sequence[SampledSpan] = field(default=())

    def __init__(
        self,
        model_input: ModelInput,
        loss_fn_inputs: Mapping[str, TensorLike],
        sampled_spans: Sequence[SampledSpan] = (),
    ) -> None:
        unknown = sorted(loss_fn_inputs.keys() - set(FIELDS))
        if unknown:
            raise ValueError(f"unknown datum field '{unknown[0]}'; the valid ones are {', '.join(FIELDS)}")
        arrays = {name: TensorData(values) for name, values in loss_fn_inputs.items()}
        object.__setattr__(self, "model_input", model_input)
        object.__setattr__(self, "loss_fn_inputs", arrays)
        object.__setattr__(self, "sampled_spans", tuple(sampled_spans))

    def with_inputs(self, **fields: TensorLike) -> "Datum":
        """Copy the datum, with some fields added or replaced.

        Args:
            **fields: The new fields, each with a value for every input token, such as `advantages=...`.

        Returns:
            The copy.

        Raises:
            ValueError: If a field's name is unknown.
        """
        return replace(self, loss_fn_inputs={**self.loss_fn_inputs, **fields})

    def to_proto(self, index: int = 0) -> trainer_pb2.Datum:
        """Convert the datum for the generated stubs.

        Args:
            index: The datum's place in its batch, which an error names.

        Returns:
            The protobuf message.

        Raises:
            ValueError: If a field is empty, is not numeric, or has the wrong number of dimensions.
        """
        message = trainer_pb2.Datum(input_tokens=self.model_input.tokens)
        target_shape = self.loss_fn_inputs["target_tokens"].shape if "target_tokens" in self.loss_fn_inputs else []
        if len(target_shape) == 2:
            message.targets_per_token = target_shape[1]
        for name, values in self.loss_fn_inputs.items():
            array = values.to_numpy()
            if message.targets_per_token and name in MATRIX_FIELDS:
                if values.shape != target_shape:
                    raise ValueError(f"datum {index}: {name} has shape {values.shape}, but the targets {target_shape}")
                array = array.ravel()
            self._check_field(name, array, index)
            if name == "target_tokens":
                message.target_tokens.extend(token_list(array, name=f"datum {index}: {name}"))
            elif name == "teacher_hidden_states":
                message.teacher_hidden_states.CopyFrom(hidden_states_to_proto(array))
            elif name == "routed_experts":
                message.routed_experts.CopyFrom(experts_to_proto(array))
            else:
                getattr(message, name).extend(array.astype(np.float32).tolist())
        for span in self.sampled_spans:
            message.sampled_spans.add(
                start=span.start,
                end=span.end,
                sampling=span.sampling.to_proto(),
                kept_sets=kept_sets_to_proto(span.kept_sets),
                adapter_digest=span.adapter_digest,
                fingerprint=span.fingerprint.to_proto() if span.fingerprint else None,
                top_logprobs=span.top_logprobs.to_proto() if span.top_logprobs else None,
                step=span.step,
                allowed_tokens=span.allowed_tokens.to_proto() if span.allowed_tokens else None,
                large_kept_sets=span.large_kept_sets.to_proto() if span.large_kept_sets else None,
                first_tokens=span.first_tokens,
            )
        return message

    def _check_field(self, name: str, array: NDArray[Any], index: int) -> None:
        dimensions = _FIELD_DIMENSIONS.get(name, 1)
        is_numeric = array.dtype.kind in "biuf"
        # On the wire an empty field is an absent one, so the trainer could not refuse it.
        is_wrongly_empty = array.size == 0 and self.model_input.length > 0
        if array.ndim != dimensions or not is_numeric or is_wrongly_empty:
            raise ValueError(
                f"datum {index}: {name} must be a {dimensions}-dimensional array with numbers for each token"
            )


def kept_sets_to_proto(sets: KeptSets | None) -> types_pb2.KeptSets | None:
    """Pack sampling supports for the generated stubs.

    Args:
        sets: Each token's support, or None.

    Returns:
        A message with their sizes and their token ids end to end, or None for None.
    """
    if sets is None:
        return None
    message = types_pb2.KeptSets()
    for support in sets:
        message.sizes.append(len(support))
        message.tokens.extend(support)
    return message


def kept_sets_from_proto(message: types_pb2.KeptSets) -> list[list[int]]:
    """Unpack sampling supports.

    Args:
        message: The protobuf message.

    Returns:
        Each token's support.
    """
    tokens = list(message.tokens)
    supports = []
    start = 0
    for size in message.sizes:
        supports.append(tokens[start : start + size])
        start += size
    return supports


def hidden_states_to_proto(array: NDArray[Any]) -> types_pb2.HiddenStates:
    """Pack hidden states as bfloat16, for the generated stubs.

    Args:
        array: The states, `[tokens, hidden size]`. They are rounded to the nearest bfloat16, with ties to even.

    Returns:
        The protobuf message.
    """
    float32_bits = array.astype(np.float32).view(np.uint32)
    is_odd = (float32_bits >> 16) & 1
    rounded = (float32_bits + 0x7FFF + is_odd) >> 16
    bfloat16_bits = np.where(np.isnan(array), _BFLOAT16_NAN, rounded)
    return types_pb2.HiddenStates(width=array.shape[1], bfloat16=bfloat16_bits.astype("<u2").tobytes())


def hidden_states_from_proto(message: types_pb2.HiddenStates) -> NDArray[np.float32]:
    """Unpack hidden states.

    Args:
        message: The protobuf message.

    Returns:
        The states, `[tokens, hidden size]`. Every bfloat16 is exact in float32.

    Raises:
        ValueError: If the bytes are not whole rows.
    """
    row_bytes = 2 * message.width
    if not row_bytes or len(message.bfloat16) % row_bytes:
        raise ValueError(f"hidden_states has {len(message.bfloat16)} bytes, which are no whole rows of {message.width}")
    float32_bits = np.frombuffer(message.bfloat16, "<u2").astype(np.uint32) << 16
    return float32_bits.view(np.float32).reshape(-1, message.width)
