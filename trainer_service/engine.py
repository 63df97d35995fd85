"""What each rank does. Every public method is an operation that `Ranks` can ask of it."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import head
from samebits.adapters import Adapter
from samebits.batch import Batch
from samebits.checkpoint import Checkpoint
from samebits.errors import InvalidInputError
from samebits.program import Program
from samebits.serving import telemetry
from samebits_client import AdamParams
from trainer_service.config import SessionConfig
from trainer_service.data import Tensors
from trainer_service.factors import SessionFactors
from trainer_service.lockstep import Lockstep
from trainer_service.micro_batch import MicroBatch
from trainer_service.objectives import Loss
from trainer_service.optimizer import Optimizer
from trainer_service.parallel import ShardedModel


@dataclass(frozen=True)
class _Session:
    factors: SessionFactors
    optimizer: Optimizer


def _teacher_head(name: str, model: str, program: Program) -> Tensor:
    checkpoint = Checkpoint(model, head_only=True)
    teacher = checkpoint.build(torch.device("cpu"))
    if teacher.vocabulary != program.model.vocabulary:
        raise InvalidInputError(
            f"the teacher {name} has {teacher.vocabulary} tokens, but the model has {program.model.vocabulary}"
        )
    return checkpoint.head_weight(teacher).to(program.kernels.device, torch.bfloat16)


class Engine:
    def __init__(self, program: Program, teachers: Mapping[str, str]) -> None:
        self.program = program
        self.teachers = {name: _teacher_head(name, model, program) for name, model in teachers.items()}
        self.lockstep = Lockstep()
        self._model = ShardedModel(program, self.lockstep)
        self._sessions: dict[str, _Session] = {}
        telemetry.SESSIONS.set_function(lambda: len(self._sessions))

    def open(self, tensors: Tensors, session: str, config: Mapping[str, Any]) -> None:
        """Start or replace a session, from whatever factors and optimizer state `tensors` holds."""
        factors = SessionFactors(SessionConfig(**config), self.program, tensors)
        opened = _Session(factors, Optimizer(factors, tensors))
        self.lockstep.agree()
        self._sessions[session] = opened

    def ping(self, tensors: Tensors) -> None:
        """The exchange itself shows that every rank is there."""

    def recover(self, operation: str) -> None:
        """After an operation that was given up."""
        if operation in ("run", "score"):
            self._model.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def close(self, tensors: Tensors, session: str) -> None:
        del self._sessions[session]

    def run(
        self, tensors: Tensors, session: str, loss: Mapping[str, Any], backward: bool, entropy: bool, budget: int
    ) -> Tensors:
        """One micro-batch. Returns its outputs, and its metrics, whose names have a colon."""
        batch = MicroBatch(self.program, self._sessions[session].factors, Loss(**loss), tensors, entropy)
        self._model.recomputes = len(tensors["input_tokens"]) > budget
        with torch.set_grad_enabled(backward):
            total, result = self._model(lambda: batch.run(self.teachers))
        if backward:
            total.backward()
        numbers = torch.stack([value.double() for value in result.metrics.values()]).cpu()
        return {name: x.cpu() for name, x in result.outputs.items()} | dict(zip(result.metrics, numbers, strict=True))

    def commit(self, tensors: Tensors, session: str, parts: Sequence[str], divided: bool) -> None:
        self._sessions[session].optimizer.commit(parts, divided)

    def discard(self, tensors: Tensors, session: str) -> None:
        self._sessions[session].optimizer.discard()

    def step(self, tensors: Tensors, session: str, adam: Mapping[str, float], tokens: int) -> Tensors:
        return {
            "norm": torch.tensor(
                self._sessions[session].optimizer.step(AdamParams(**adam), tokens, self.lockstep.agree),
                dtype=torch.float64,
            )
        }

    @torch.no_grad()
    def score(self, tensors: Tensors, adapter: Adapter | None = None) -> Tensors:
        """Plain logprobs and hidden states of one sequence, under an adapter that belongs to no session."""
        kernels, layer = self.program.kernels, self.program.model.lm_head
        lora = adapter.products(self.program.sites, kernels.device) if adapter else {}
        tokens = tensors["tokens"].to(kernels.device)

        def job() -> Tensors:
            hidden = self.program.model(Batch.packed(kernels, tokens[:-1], [len(tokens) - 1], lora))
            query = head.Query(tokens[1:], head.unfiltered(len(hidden), kernels.device))
            return {
                "hidden": hidden,
                "logprobs": head.score(kernels, hidden, layer.weight, lora.get(layer.name), query).logprobs,
            }

        return {name: x.cpu() for name, x in self._model(job).items()}

    # Every rank holds the same factors and moments, so rank 0 answers these two alone.

    def export(self, session: str) -> Adapter:
        return self._sessions[session].factors.export()

    def state(self, session: str) -> Tensors:
        tensors = self._sessions[session].factors.masters | self._sessions[session].optimizer.state()
        return {name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}
