"""One micro-batch: from its packed tensors, through the head, to a loss, outputs and metrics.

A micro-batch has one row for each token, and its rows narrow down in steps:

    scored   rows that go through the head: those with a target, and for a critic all of them
    counted  scored rows that add to the loss: those with a target and a weight other than 0
    sampled  scored rows that a sampler drew, whose logprobs are compared with the sampler's

Where datums share a prefix, the model and the head work on fewer rows than that, and their results are copied out to
every datum. So the loss and the metrics see no difference.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits import head, ops
from samebits.batch import Batch
from samebits.distributed.group import ALONE, Group, cut
from samebits.head.edited_outputs import IS_EDITED, EditedOutputs
from samebits.head.shards import Rows, Shards
from samebits.kernels.records import LoraTerm, to_device
from samebits.prefix_tree import Copies, PrefixTree
from samebits.program import Program
from samebits.serving.ranks import Tensors
from samebits_client.data import IGNORED
from trainer_service.objectives import metrics
from trainer_service.objectives.losses import Loss
from trainer_service.objectives.records import Alternatives, Tokens
from trainer_service.parallel import context

Mask = NDArray[np.bool_]
HostArrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Task:
    """What to do with each micro-batch of a pipeline step."""

    lora: Mapping[str, LoraTerm]
    loss: Loss
    value_head: Callable[[Tensor], Tensor] | None = None  # from [tokens, hidden] to [tokens]
    include_entropy: bool = False
    include_hidden_states: bool = False


@dataclass(frozen=True, kw_only=True)
class _SharedHead:
    """How the head works on a prefix tree: once for the scored rows that ask the same of the same hidden state."""

    rows: Mask  # the scored rows that go through the head
    inputs: Copies  # from the model's hidden states to those rows
    outputs: Copies  # from those rows to all scored rows

    @staticmethod
    def of(tree: PrefixTree, host: HostArrays, scored: Mask, *, task: Task, device: torch.device) -> "_SharedHead":
        """Compare each row with its *original*, the row of the first datum that has the same prefix."""
        originals = tree.own_tokens[tree.token_rows]
        if task.loss.objective.critic:
            asks_the_same = np.ones_like(scored)
        elif "teacher_hidden_states" in task.loss.fields:
            asks_the_same = np.zeros_like(scored)
        else:
            has_no_support = host["kept_sizes"] == 0
            asks_the_same = has_no_support & has_no_support[originals]
            asks_the_same &= host["target_tokens"] == host["target_tokens"][originals]
            asks_the_same &= (host["sampling"] == host["sampling"][originals]).all(axis=1)
            if IS_EDITED in host:  # Equal prefixes may differ in where the output began, and so in their edits.
                asks_the_same &= ~host[IS_EDITED] & ~host[IS_EDITED][originals]
            if host["alternative_tokens"].size:
                asks_the_same &= (host["alternative_tokens"] == host["alternative_tokens"][originals]).all(axis=1)

        numbers = np.arange(len(scored))
        answered_by = np.where(asks_the_same, originals, numbers)
        rows = scored & (answered_by == numbers)
        place_in_head = rows.cumsum() - 1
        return _SharedHead(
            rows=rows,
            inputs=Copies.of(tree.token_rows[rows], rows=tree.row_count, device=device),
            outputs=Copies.of(place_in_head[answered_by[scored]], rows=int(rows.sum()), device=device),
        )


class MicroBatch:
    """Construct it, run the model on `batch`, and then call `finish`, `fetch` and `results`, in that order.

    Everything that needs the host is worked out before the model runs, so that the device never waits for it.
    Under context parallelism, the model and the head see this rank's block of the rows, and the loss sees them all.
    """

    def __init__(
        self, program: Program, task: Task, data: Tensors, *, context_group: Group = ALONE, head_group: Group = ALONE
    ) -> None:
        """`data` is a micro-batch as `packing` describes it."""
        self._program = program
        self._task = task
        self._context_group = context_group
        self._head_shards = Shards(head_group, program.model.vocabulary, Rows.RAGGED)
        self._row_count = len(data["input_tokens"])
        self._outputs: Tensors = {}
        self._metrics: Tensors = {}
        self._copied_to_host: torch.cuda.Event | None = None

        # The host's work is done in numpy, since torch would wake its threads.
        host = {name: x.numpy() for name, x in data.items() if x.dtype != torch.bfloat16}
        lengths = data["lengths"].tolist()
        block = cut(context_group.own(self._row_count))
        tree = None
        if "shared_lengths" in data:
            tree = PrefixTree(lengths, data["shared_lengths"].tolist(), program.kernels.device)
            self.batch = Batch.sharing_prefixes(program.kernels, data["input_tokens"], tree, task.lora)
        else:
            self.batch = Batch.packed(program.kernels, data["input_tokens"][block], lengths, task.lora)
            self.batch.rows = block
        self._datums_per_row: Tensor | None = None
        self._replayed_per_layer = self._replay_routing(host["routed_experts"][block], tree)

        has_target = host["target_tokens"] != IGNORED
        counted = has_target & (host["weights"] != 0)
        scored = np.ones_like(has_target) if task.loss.objective.critic else has_target
        scored_here = np.zeros_like(scored)
        scored_here[block] = scored[block]
        self._shared_head = None
        if tree:
            self._shared_head = _SharedHead.of(tree, host, scored, task=task, device=program.kernels.device)
            scored_here = self._shared_head.rows

        datum_starts = np.cumsum(lengths)[:-1]
        self._counted_per_datum = [int(rows.sum()) for rows in np.split(counted, datum_starts)]
        self._scored_per_rank = scored.reshape(context_group.size, -1).sum(axis=1).tolist()
        self._scored_in_block = self._indices(scored[block])
        self._scored = self._indices(scored)
        self._counted_of_scored = self._indices(counted[scored])
        self._sampled_of_scored = self._indices(host["sampled"][scored])
        self._counted_is_sampled = self._to_device(host["sampled"][counted])

        field_names = {"weights", "logprobs", *task.loss.fields, *task.loss.objective.optional_fields}
        field_names.discard("teacher_hidden_states")
        self._fields = {name: self._to_device(host[name][scored]) for name in field_names}
        self._alternative_fields: Tensors = {}  # each [counted rows, k]
        if host["alternative_tokens"].size:
            for name in ("tokens", *task.loss.alternative_fields):
                self._alternative_fields[name] = self._to_device(host[f"alternative_{name}"][counted])
        self._teacher_hidden = None
        if "teacher_hidden_states" in data:
            self._teacher_hidden = to_device(data["teacher_hidden_states"][scored_here], program.kernels.device)
        edits = EditedOutputs.from_tensors(data, program.kernels.device, rows=scored_here)
        self._query = self._head_query(host, scored_here, edits)

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(array), self._program.kernels.device)

    def _indices(self, mask: Mask) -> Tensor:
        return self._to_device(np.flatnonzero(mask))

    def _replay_routing(self, recorded: NDArray[Any], tree: PrefixTree | None) -> int:
        """Make the model use the `recorded` experts [rows, layers, k]. Return a layer's number of such assignments."""
        if not len(recorded):
            return 0
        recorded_rows = int(np.count_nonzero(recorded[:, 0, 0] >= 0))
        if tree:
            recorded = recorded[tree.own_tokens]
            self._datums_per_row = self._to_device(np.bincount(tree.token_rows))
        by_layer = self._to_device(recorded).transpose(0, 1)
        self.batch.recorded_experts = by_layer.to(torch.int32, memory_format=torch.contiguous_format).unbind()
        return recorded_rows * recorded.shape[2]

    def _head_query(self, host: HostArrays, scored_here: Mask, edits: EditedOutputs | None) -> head.Query:
        """Say what the head computes for this rank's scored rows."""
        recorded_support = None
        if len(host["kept_tokens"]):
            row_of_entry = np.repeat(np.arange(self._row_count), host["kept_sizes"])
            entry_is_here = scored_here[row_of_entry]
            head_row_of_entry = (scored_here.cumsum() - 1)[row_of_entry]
            recorded_support = (
                self._to_device(head_row_of_entry[entry_is_here]),
                self._to_device(host["kept_tokens"][entry_is_here]),
            )
        alternatives = None
        if self._alternative_fields:
            alternatives = self._to_device(host["alternative_tokens"][scored_here])
        return head.Query(
            alternatives=alternatives,
            tokens=self._to_device(host["target_tokens"][scored_here]),
            sampling=head.row_sampling(host["sampling"][scored_here], self._program.kernels.device),
            supports=recorded_support,
            edits=edits,
            plain=self._task.loss.needs_plain_logprobs,
            entropy=self._task.include_entropy,
        )

    def _head_inputs(self, hidden: Tensor) -> Tensor:
        """Turn the model's hidden states into those of the rows that go through this rank's head."""
        if self._shared_head:
            return ops.copy_rows(hidden, self._shared_head.inputs)
        return hidden.index_select(0, self._scored_in_block)

    def _gather(self, x: Tensor) -> Tensor:
        """Turn [the rows that went through this rank's head, ...] into [all scored rows, ...]."""
        if self._shared_head:
            return ops.copy_rows(x, self._shared_head.outputs)
        return context.gather_for_loss(x, self._context_group, self._scored_per_rank)

    def _score(self, hidden: Tensor, teachers: Mapping[str, Tensor]) -> head.Scores:
        """Run the LM head on this rank's scored rows, and return the scores of all scored rows."""
        loss = self._task.loss
        lm_head = self._program.model.head(self._task.lora)
        query = self._query
        if self._teacher_hidden is not None:
            weight = teachers.get(
                loss.teacher, self._program.model.lm_head.weight
            )  # the base model's, if none is named
            query = replace(query, teacher=head.Teacher(self._teacher_hidden, weight, reverse=loss.reverse_kl))
        scores = head.score(self._program.kernels, hidden, lm_head, query, self._head_shards)
        alternative_logprobs = scores.alternative_logprobs
        return replace(
            scores,
            alternative_logprobs=alternative_logprobs
            if query.alternatives is None
            else self._gather(alternative_logprobs),
            logprobs=self._gather(scores.logprobs),
            plain_logprobs=self._gather(scores.plain_logprobs) if query.plain else scores.plain_logprobs,
            divergence=scores.divergence if query.teacher is None else self._gather(scores.divergence),
            entropy=self._gather(scores.entropy) if query.entropy else scores.entropy,
        )

    def _head_metrics(self, scores: head.Scores) -> Tensors:
        sampled = self._sampled_of_scored
        found = metrics.parity(scores.logprobs.detach()[sampled], self._fields["logprobs"][sampled])
        found["outside_kept_set:sum"] = (scores.logprobs == -torch.inf).sum()
        if self._task.include_entropy:
            found |= metrics.mean("entropy", scores.entropy[self._counted_of_scored])
        return found

    def _counted(self, x: Tensor) -> Tensor:
        """Turn [scored rows] into float64 [counted rows]. A tensor that was not asked for stays empty."""
        if len(x):
            x = x.index_select(0, self._counted_of_scored)
        return x.double()

    def _loss_inputs(self, scores: head.Scores, values: Tensor) -> Tokens:
        logprobs = self._counted(scores.logprobs)
        in_support = logprobs != -torch.inf
        fields = {name: self._counted(x) for name, x in self._fields.items() if name != "weights"}
        absent = logprobs.new_empty(0)
        return Tokens(
            per_datum=self._counted_per_datum,
            logprobs=logprobs.where(in_support, 0),
            plain_logprobs=self._counted(scores.plain_logprobs),
            divergence=self._counted(scores.divergence),
            values=self._counted(values),
            in_support=in_support,
            sampled=self._counted_is_sampled,
            sampler_logprobs=fields["logprobs"],
            advantages=fields.get("advantages", absent),
            returns=fields.get("returns", absent),
            old_values=fields.get("old_values", absent),
            ref_logprobs=fields.get("ref_logprobs", absent),
            teacher_logprobs=fields.get("teacher_logprobs", absent),
            logprob_gradients=fields.get("logprob_gradients", absent),
            sequence_ratio_mask=fields.get("sequence_ratio_mask", absent),
            alternatives=self._alternatives(scores) if self._alternative_fields else None,
        )

    def _alternatives(self, scores: head.Scores) -> Alternatives:
        logprobs = self._counted(scores.alternative_logprobs)
        present = self._alternative_fields["tokens"] != IGNORED
        in_support = present & (logprobs != -torch.inf)
        fields = {name: x.double() for name, x in self._alternative_fields.items() if name != "tokens"}
        absent = logprobs.new_empty(0)
        return Alternatives(
            logprobs=logprobs.where(in_support, 0),
            present=present,
            in_support=in_support,
            weights=fields.get("weights", absent),
            logprob_gradients=fields.get("logprob_gradients", absent),
            sampler_logprobs=fields.get("logprobs", absent),
        )

    def finish(self, hidden: Tensor, teachers: Mapping[str, Tensor]) -> Tensor:
        """Turn the final hidden states [this rank's rows, hidden] into the summed loss, as float64 [1].

        `teachers` has this rank's shard of each teacher's LM head.
        """
        task = self._task
        hidden = self._head_inputs(hidden)
        absent = hidden.new_empty(0, dtype=torch.float32)
        found: Tensors = {}
        if task.value_head and task.loss.objective.critic:
            values = self._gather(task.value_head(hidden))
            scores = head.Scores(
                logprobs=absent,
                plain_logprobs=absent,
                divergence=absent,
                alternative_logprobs=absent,
                entropy=absent,
                drawn=absent,
            )
            outputs = {"state_values": values}
        else:
            values = absent
            scores = self._score(hidden, teachers)
            outputs = {"logprobs": scores.logprobs}
            if self._alternative_fields and task.loss.objective.matrix_targets:
                outputs["alternative_logprobs"] = scores.alternative_logprobs
            if task.include_hidden_states:
                outputs["hidden"] = self._gather(hidden)
            if task.include_entropy:
                outputs["entropy"] = scores.entropy
            found |= self._head_metrics(scores)

        terms = task.loss.terms(self._loss_inputs(scores, values))
        weighted_loss = terms.loss * self._counted(self._fields["weights"])
        for name, quantity in {"loss": weighted_loss, **terms.means}.items():
            found |= metrics.mean(name, quantity)
        found["tokens:sum"] = found["loss:count"]

        if self._context_group.rank == 0:  # The group's other ranks have the same.
            self._metrics = found
            self._outputs = {name: self._spread_over_rows(x.detach()) for name, x in outputs.items()}
        return weighted_loss.sum(dim=0, keepdim=True)

    def _spread_over_rows(self, x: Tensor) -> Tensor:
        """Turn [scored rows, ...] into [rows, ...], with 0 in the rows that were not scored."""
        return x.new_zeros(self._row_count, *x.shape[1:]).index_copy(0, self._scored, x)

    def _routing_metrics(self) -> Tensors:
        """Count the replayed token-expert assignments, and those that the router would not have made itself."""
        recorded = self.batch.recorded_experts
        chosen = self.batch.chosen_experts
        if not (recorded and chosen):
            return {}
        replayed_ids = torch.stack([recorded[layer] for layer in chosen])  # [layers, rows, k]
        chosen_ids = torch.stack(list(chosen.values()))
        agreeing_per_row = (replayed_ids.unsqueeze(3) == chosen_ids.unsqueeze(2)).sum(dim=(0, 2, 3))
        if self._datums_per_row is not None:
            agreeing_per_row *= self._datums_per_row
        agreeing = agreeing_per_row.sum(dtype=torch.float64)
        replayed = agreeing.new_full((), self._replayed_per_layer * len(chosen))
        return {"replayed_experts:sum": replayed, "differing_experts:sum": replayed - agreeing}

    def fetch(self) -> None:
        """Start copying the results to the host. Call it before the backward pass, so that they do not wait for it."""
        self._metrics |= self._routing_metrics()
        self._outputs = {name: x.to("cpu", non_blocking=True) for name, x in self._outputs.items()}
        if self._metrics:
            numbers = torch.stack([value.double() for value in self._metrics.values()])
            self._metrics = dict(zip(self._metrics, numbers.to("cpu", non_blocking=True), strict=True))
        if self.batch.tokens.is_cuda:
            self._copied_to_host = torch.cuda.current_stream().record_event()

    def results(self) -> Tensors:
        """Wait for the copies, and return this rank's outputs [rows, ...] and its scalar metrics."""
        if self._copied_to_host:
            self._copied_to_host.synchronize()
        return self._outputs | self._metrics
