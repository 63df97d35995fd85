"""One micro-batch: from its tensors, through the model and the head, to a loss, outputs and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits import head
from samebits.batch import Batch
from samebits.program import Program
from samebits_client.data import IGNORED
from trainer_service import metrics
from trainer_service.data import Tensors
from trainer_service.factors import SessionFactors
from trainer_service.objectives import Loss, Tokens


@dataclass(frozen=True)
class Result:
    outputs: Tensors  # float32, with one value a token
    metrics: Tensors


class MicroBatch:
    """Everything that needs the host is worked out here, before the model runs, so that the device never waits."""

    def __init__(self, program: Program, factors: SessionFactors, loss: Loss, data: Tensors, entropy: bool) -> None:
        self._program, self._factors, self._loss, self._entropy = program, factors, loss, entropy
        device, lengths = program.kernels.device, data["lengths"].tolist()
        self._batch = Batch.packed(program.kernels, data["input_tokens"], lengths, factors.lora)
        targeted = data["target_tokens"] != IGNORED
        counts = targeted & (data["weights"] != 0)
        scored = torch.ones_like(targeted) if loss.objective.critic else targeted
        self._per_datum = [int(part.sum()) for part in counts.split(lengths)]
        self._rows, self._counted, self._sampled = (
            mask.nonzero()[:, 0].to(device) for mask in (scored, counts[scored], data["sampled"][scored])
        )
        names = {"weights", "target_tokens", "logprobs", *loss.fields}
        self._fields = {name: data[name][scored].to(device) for name in names}
        self._sampling = head.row_sampling(data["sampling"][scored], device)
        self._kept = None
        if len(data["kept_tokens"]):
            owners = torch.repeat_interleave(data["kept_sizes"])
            rows = (scored.cumsum(0) - 1)[owners]
            self._kept = rows[scored[owners]].to(device), data["kept_tokens"][scored[owners]].to(device)

    def _score(self, hidden: Tensor, teachers: Mapping[str, Tensor]) -> head.Scores:
        layer, options, teacher = self._program.model.lm_head, self._loss.options, None
        if (states := self._fields.get("teacher_hidden_states")) is not None:
            teacher = head.Teacher(states, teachers.get(options["teacher"], layer.weight), options["mode"] == "reverse")
        query = head.Query(
            self._fields["target_tokens"],
            self._sampling,
            self._kept,
            plain=self._loss.needs_plain_logprobs,
            entropy=self._entropy,
            teacher=teacher,
        )
        return head.score(self._program.kernels, hidden, layer.weight, self._factors.lora.get(layer.name), query)

    def run(self, teachers: Mapping[str, Tensor]) -> tuple[Tensor, Result]:
        """The summed loss, and the rest."""
        hidden = self._program.model(self._batch).index_select(0, self._rows)
        none = hidden.new_empty(0, dtype=torch.float32)
        if self._loss.objective.critic:
            values, scores = self._factors.values(hidden), head.Scores(none, none, none, none, none)
            outputs, found = {"state_values": values}, {}
        else:
            values, scores = none, self._score(hidden, teachers)
            outputs = {"logprobs": scores.logprobs}
            found = metrics.parity(scores.logprobs.detach()[self._sampled], self._fields["logprobs"][self._sampled])
            found["outside_kept_set:sum"] = (scores.logprobs == -torch.inf).sum()
            if self._entropy:
                outputs["entropy"] = scores.entropy
                found |= metrics.mean("entropy", scores.entropy[self._counted])

        def counted(x: Tensor) -> Tensor:
            return (x.index_select(0, self._counted) if len(x) else x).double()

        logprobs = counted(scores.logprobs)
        kept = logprobs != -torch.inf
        fields = {name: counted(x) for name, x in self._fields.items() if x.dtype == torch.float32}
        others = map(counted, (scores.plain_logprobs, scores.divergence, values))
        terms = self._loss.objective.terms(
            Tokens(fields, self._per_datum, logprobs.where(kept, 0), kept, *others), self._loss.options
        )
        weighted = terms.loss * fields["weights"]
        for name, quantity in {"loss": weighted, **terms.means}.items():
            found |= metrics.mean(name, quantity)
        found["tokens:sum"] = found["loss:count"]
        blank = none.new_zeros(len(self._batch.tokens))
        return weighted.sum(), Result(
            {name: blank.index_copy(0, self._rows, x.detach()) for name, x in outputs.items()}, found
        )
