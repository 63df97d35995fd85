"""Adapters in SGLang's scheduler: which are loaded, which can share a batch, and which one each request runs with.

SGLang keeps its LoRA endpoints, its names for adapters, its admission, and a prefix cache for each adapter. It knows a
loaded adapter by a `lora_id` of its own making, and the base model by None.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Protocol

import torch
from cachetools import LRUCache
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.model_executor.runner_utils.capture_mode import get_capture_lora_variant, get_is_capture_mode
from sglang.srt.runtime_context import get_parallel

from samebits import adapters
from samebits.adapters.adapter import Adapter
from samebits.adapters.file import DIGEST
from samebits.adapters.full_weights import FullWeights
from samebits.adapters.lora import padded_rank
from samebits.batch import Lora, MixedLora
from samebits.errors import InvalidInputError, SamebitsError, UnsupportedError
from samebits.kernels.interface import LoraSlots
from samebits.kernels.records import LoraTerm
from samebits.program import Program
from samebits.sglang_plugin import SPOOL, relay
from samebits.sglang_plugin.shards import own_shard
from samebits.sglang_plugin.versions import Versions

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

_MAX_BATCH_REQUESTS = 1 << 16
_BASE_MODEL_SLOT = 0
# A slot table's scratch memory grows with its rank limit times the batch's rows. So batches outside CUDA graphs, which
# can be long, use a table with this limit unless one of their adapters is over it.
_USUAL_MAX_RANK = 256


class ServedModel(Protocol):
    """What the slots need of `ExactModel`."""

    program: Program
    adapters: AdapterSlots | None


def _fields_of(ref: LoRARef) -> dict[str, object]:
    return {name: getattr(ref, name) for name in ("lora_id", "lora_name", "lora_path", "pinned")}


class AdapterSlots:
    """Stands in for SGLang's LoRAManager, which can only wrap SGLang's own layer classes.

    Every loaded adapter's weights stay on the device. The kernels for mixed batches reach them through a table with
    `max_device_loras` slots, which go to the most recently used adapters. Slot 0 is the base model's.
    """

    # SGLang reads these attributes of its LoRAManager.
    attn_dp_enabled = False
    memory_pool = None
    num_pinned_loras = 0
    supports_prefill_cuda_graph = False
    # With this, SGLang captures a second graph, without LoRA kernels, for batches that use no adapter.
    lora_backend = SimpleNamespace(name="samebits", skip_inactive_dense_lora=True)

    def __init__(
        self,
        base_model: ServedModel,
        max_device_loras: int,
        max_lora_rank: int,
        lora_paths: Iterable[LoRARef] | None,
        **_: object,
    ) -> None:
        self._program = base_model.program
        self._capacity = max_device_loras
        self._max_rank = max_lora_rank

        # What is loaded, by lora_id.
        self.lora_refs: dict[str, LoRARef] = {}
        self.digests: dict[str, str] = {}
        self._lora_terms: dict[str, dict[str, LoraTerm]] = {}  # and then by matmul; empty for full weights
        self._high_rank_ids: set[str] = set()  # those that the usual table cannot hold
        self._versions = Versions(self._program.model)

        # What is in a slot.
        self._full_table = self._new_slot_table(max_lora_rank)
        self._usual_table = self._new_slot_table(min(max_lora_rank, _USUAL_MAX_RANK))
        self._slots: LRUCache[str, int] = LRUCache(maxsize=max_device_loras)
        self._free_slots = set(range(1, max_device_loras + 1))

        # The batch that was prepared last. CUDA graphs read its requests' slots from this one buffer.
        self._prepared_ids: list[str | None] = []
        self._request_slots = torch.zeros(_MAX_BATCH_REQUESTS, dtype=torch.int32, device=self._program.kernels.device)

        base_model.adapters = self
        for fields in relay.from_first_rank([_fields_of(ref) for ref in lora_paths or ()]):
            self._load(LoRARef(**fields))

    def load_lora_adapter(self, ref: LoRARef) -> LoRAUpdateOutput:
        """Load an adapter from its file or folder. A refusal is an answer, since an exception would end the server."""
        try:
            self._load(ref)
        except (SamebitsError, OSError, torch.OutOfMemoryError) as error:
            return self._update_output(error=str(error))
        return self._update_output()

    def unload_lora_adapter(self, ref: LoRARef) -> LoRAUpdateOutput:
        """Free an adapter. SGLang calls this once no request uses it."""
        lora_id = ref.lora_id
        self._wait_for_device()  # the overlap scheduler may have one more step in flight
        if lora_id == self._versions.serving:
            self._versions.serve(None)
            self._wait_for_device()
        self._prepared_ids = []
        if lora_id in self._slots:
            slot = self._slots.pop(lora_id)
            self._fill_slot(slot, lora_id=None)
            self._free_slots.add(slot)
        self._high_rank_ids.discard(lora_id)
        self._lora_terms.pop(lora_id, None)
        self._versions.loaded.pop(lora_id, None)
        self.digests.pop(lora_id, None)
        self.lora_refs.pop(lora_id, None)
        return self._update_output()

    def version(self, lora_id: str | None) -> str | None:
        """Return the id of the full weights that a request runs on, or None for the base model's weights."""
        return lora_id if lora_id in self._versions.loaded else None

    def validate_lora_batch(self, lora_ids: Collection[str | None]) -> bool:
        """Say whether these different adapters can run in one batch.

        Full weights have a batch to themselves, so other requests wait until theirs have ended.
        """
        versions = {self.version(lora_id) for lora_id in lora_ids}
        slots_needed = sum(1 for lora_id in lora_ids if lora_id)
        return len(versions) <= 1 and slots_needed <= self._capacity

    def prepare_lora_batch(self, forward_batch: ForwardBatch) -> None:
        """Put a batch's weights in place, and write each request's slot where CUDA graphs read it."""
        lora_ids = list(forward_batch.lora_ids)
        if lora_ids == self._prepared_ids:
            return
        if not self.validate_lora_batch(set(lora_ids)):
            raise RuntimeError("samebits: SGLang made a batch of adapters that cannot run together")
        if lora_ids:
            self._serve_version(self.version(lora_ids[0]))
        slots_by_id = self._assign_slots([lora_id for lora_id in dict.fromkeys(lora_ids) if lora_id])
        request_slots = [slots_by_id[lora_id] if lora_id else _BASE_MODEL_SLOT for lora_id in lora_ids]
        on_host = torch.tensor(request_slots, dtype=torch.int32, device="cpu")
        self._request_slots[: len(lora_ids)].copy_(on_host, non_blocking=True)
        self._prepared_ids = lora_ids

    def lora_by_request(self, forward_batch: ForwardBatch) -> Lora:
        """Return the adapters of the prepared batch: one for all requests, or else a slot for each request."""
        if get_is_capture_mode():
            if get_capture_lora_variant() == "nolora":
                return {}
            table = self._full_table  # a CUDA graph must serve whatever adapters come later
        else:
            lora_ids = set(forward_batch.lora_ids or [None])
            if len(lora_ids) == 1:
                lora_id = lora_ids.pop()
                return self._lora_terms[lora_id] if lora_id else {}
            table = self._usual_table if lora_ids.isdisjoint(self._high_rank_ids) else self._full_table
        return MixedLora(table, self._request_slots[: forward_batch.batch_size])

    def _do_nothing(self, *args: object, **kwargs: object) -> None:
        """Adapters stay on the device, and need no buffers that depend on the batch."""

    fetch_new_loras = _do_nothing
    reset_lora_batch = _do_nothing
    reset_routing_cache = _do_nothing
    init_decode_cuda_graph_batch_info = _do_nothing

    def _load(self, ref: LoRARef) -> None:
        with relay.on_this_machine(Path(ref.lora_path)) as path:
            loaded = adapters.read(path, self._program, copy=False)
        rank = max(loaded.ranks.values()) if isinstance(loaded, Adapter) else 0
        if rank > self._max_rank:
            raise UnsupportedError(f"the adapter's rank is {rank}, over the sampler's --max-lora-rank {self._max_rank}")

        terms = {}
        with ThreadPoolExecutor(max_workers=1) as hasher:  # It works while the weights move to the device.
            hashing = hasher.submit(lambda: loaded.digest)
            if isinstance(loaded, Adapter):
                terms = loaded.matmuls(self._program.model, self._program.kernels.device)
        digest = hashing.result()
        if DIGEST.fullmatch(ref.lora_name) and ref.lora_name != digest:
            raise InvalidInputError(f"the adapter named {ref.lora_name} has the digest {digest}")

        if isinstance(loaded, FullWeights):
            self._versions.add(ref.lora_id, self._part_to_keep(loaded))
        self._lora_terms[ref.lora_id] = terms
        if rank > _USUAL_MAX_RANK:
            self._high_rank_ids.add(ref.lora_id)
        self._wait_for_device()  # the model runs on another stream
        self.digests[ref.lora_id] = digest
        self.lora_refs[ref.lora_id] = ref

    def _part_to_keep(self, weights: FullWeights) -> FullWeights:
        if get_parallel().tp_size == 1 and weights.file:  # It is not in a user's folder, which may be written to again.
            return weights
        return own_shard(weights, self._program.model, folder=Path(os.environ[SPOOL]))

    def _update_output(self, error: str = "") -> LoRAUpdateOutput:
        paths_by_name = {ref.lora_name: ref.lora_path for ref in self.lora_refs.values()}
        return LoRAUpdateOutput(success=not error, error_message=error, loaded_adapters=paths_by_name)

    def _new_slot_table(self, max_rank: int) -> LoraSlots:
        matmuls = self._program.model.matmuls
        names: list[str] = []
        for matmul in matmuls:
            names.extend(matmul.routed_names or [matmul.name])
        # A fused matmul, such as that of q, k and v, has the ranks of its target modules side by side.
        most_target_modules = max(len(matmul.lora_targets) for matmul in matmuls)
        slot_count = self._capacity + 1
        return self._program.kernels.lora_slots(names, slot_count, most_target_modules * padded_rank(max_rank))

    def _assign_slots(self, lora_ids: list[str]) -> dict[str, int]:
        """Give each of a batch's different adapters a slot, and return the slots."""
        # Looking these up marks them as recently used, so none of them is evicted for the others.
        slots_by_id = {lora_id: self._slots[lora_id] for lora_id in lora_ids if lora_id in self._slots}
        for lora_id in lora_ids:
            if lora_id not in slots_by_id:
                slot = self._take_slot()
                self._fill_slot(slot, lora_id)
                self._slots[lora_id] = slot
                slots_by_id[lora_id] = slot
        return slots_by_id

    def _take_slot(self) -> int:
        """Return a free slot, or else that of the least recently used adapter."""
        if self._free_slots:
            return self._free_slots.pop()
        _, slot = self._slots.popitem()
        return slot

    def _fill_slot(self, slot: int, lora_id: str | None) -> None:
        """Put a loaded adapter in a slot of both tables, or with None empty it."""
        terms = self._lora_terms[lora_id] if lora_id else {}
        self._full_table.assign(slot, terms)
        self._usual_table.assign(slot, {} if lora_id in self._high_rank_ids else terms)

    def _serve_version(self, version: str | None) -> None:
        if version != self._versions.serving:
            self._wait_for_device()  # no step may still read the weights that are overwritten
            self._versions.serve(version)
            self._wait_for_device()

    def _wait_for_device(self) -> None:
        if self._program.kernels.device.type == "cuda":
            torch.cuda.synchronize()
