"""What the LM head is given, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from samebits import ops
from samebits.head.contract import Contract
from samebits.head.edited_outputs import EditedOutputs
from samebits.kernels.interface import Kernels
from samebits.kernels.records import LoraTerm, RowSampling
from samebits.ops.matmul import AffineOutput


@dataclass(frozen=True)
class Head:
    """The LM head, for the part of the vocabulary that this rank holds."""

    weight: Tensor  # [tokens, hidden]
    lora: LoraTerm | None = None
    contract: Contract = field(default_factory=Contract)
    leaf: Tensor | None = None  # collects the gradient of `weight`, if that is trained

    @property
    def leaves(self) -> Sequence[Tensor]:
        """The leaves of whatever is trained: the weight, the LoRA term, or nothing."""
        return ops.leaves(self.lora) if self.leaf is None else [self.leaf]

    def logits(self, kernels: Kernels, hidden: Tensor) -> AffineOutput:
        """Return the logits [rows, tokens], rounded as the contract says and widened to float32."""
        logits, lora_hidden = ops.affine(
            kernels, hidden, weight=self.weight, bias=None, lora=self.lora, dtype=self.contract.logits
        )
        return AffineOutput(logits.float(), lora_hidden)

    def hidden_gradient(self, kernels: Kernels, grad_logits: Tensor, grad_lora_hidden: Tensor | None) -> Tensor:
        """Return this rank's term [rows, hidden] of the hidden states' gradient."""
        return ops.input_gradient(
            kernels,
            grad_logits,
            weight=self.weight,
            lora=self.lora,
            grad_lora_hidden=grad_lora_hidden,
            dtype=self.contract.gradient,
        )


@dataclass(frozen=True)
class Teacher:
    """For distillation: another model's distribution over the same vocabulary, as its hidden states and LM head."""

    hidden: Tensor  # [rows, the teacher's hidden]
    weight: Tensor  # [this rank's tokens, the teacher's hidden]
    reverse: bool  # whether the divergence is KL(ours || teacher's), or else KL(teacher's || ours)


@dataclass(frozen=True)
class Query:
    """What to compute for each row."""

    tokens: Tensor  # int64 [rows]: the tokens whose logprobs are wanted
    sampling: RowSampling
    # Recorded sampling supports, as equally long lists of rows and of tokens. A row in them keeps just its tokens.
    supports: tuple[Tensor, Tensor] | None = None
    draws: tuple[Tensor, Tensor] | None = None  # int64 [rows] seeds and positions, to draw each row's token again
    plain: bool = False  # whether `Scores.plain_logprobs` is wanted
    entropy: bool = False  # whether `Scores.entropy` is wanted
    teacher: Teacher | None = None
    alternatives: Tensor | None = None  # int64 [rows, k]: further tokens to score, with a negative id for none
    edits: EditedOutputs | None = None  # the rows' logit edits, which `plain` and `teacher` do not see


@dataclass(frozen=True)
class Scores:
    """Each field is [rows], or empty if it was not asked for. The first four carry gradients."""

    logprobs: Tensor  # under the sampling settings; -inf, with no gradient, outside the sampling support
    plain_logprobs: Tensor  # at temperature 1, unfiltered
    divergence: Tensor  # the KL with the teacher, both at temperature 1, unfiltered
    alternative_logprobs: Tensor  # [rows, k], as `logprobs` are; 0 where there is no token
    entropy: Tensor  # of the distribution that `logprobs` is from
    drawn: Tensor  # int64: the token that each row's seed draws
