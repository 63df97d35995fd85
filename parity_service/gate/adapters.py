"""The adapters of one gate run: its own seeded ones, and those that it was given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from parity_service.gate.probes.lora import ProbeAdapters
from parity_service.gate.server_info import ServerInfo
from samebits.adapters.adapter import Adapter, Version
from samebits.errors import SamebitsError
from samebits.program import Program
from samebits.testing.synthetic import hashed_adapter

_MAX_LOADED_ADAPTERS_TO_PROBE = 4
_ALL_MODULES = ""  # every module's name contains it
_OWN_ADAPTERS = 3


class GateAdapters:
    """Keeps a run's adapters by digest. `find_given` returns one that the caller supplied."""

    def __init__(self, program: Program, find_given: Callable[[str], Version]) -> None:
        self._program = program
        self._find_given = find_given
        self._by_digest: dict[str, Version] = {}
        self._probed: list[str] = []

    def get(self, digest: str) -> Version:
        if digest not in self._by_digest:
            self._by_digest[digest] = self._find_given(digest)
        return self._by_digest[digest]

    def file_parts(self, digest: str) -> Iterator[memoryview]:
        """Return an adapter as the safetensors file that a sampler is sent."""
        return self.get(digest).file_parts(self._program.name)

    def choose(self, info: ServerInfo, given: Sequence[str], *, seed: int, read_only: bool) -> ProbeAdapters:
        """Return the adapters to probe with. A read-only run can use only those that the sampler has loaded."""
        for digest in given:
            self.get(digest)  # refuses an unknown one
        usable = [digest for digest in given if not read_only or digest in info.loaded_digests]
        loaded = [digest for digest in info.loaded_digests if self._is_readable(digest)]
        usable += loaded[:_MAX_LOADED_ADAPTERS_TO_PROBE]
        chosen = ProbeAdapters(given=list(dict.fromkeys(usable)))

        if not info.is_stock and not read_only:
            first_seed = _OWN_ADAPTERS * seed
            lm_head = self._program.model.lm_head.name
            low_rank = self._add_random(info, rank=4, seed=first_seed, module=_ALL_MODULES)
            high_rank = self._add_random(info, rank=17, seed=first_seed + 1, module=_ALL_MODULES)
            on_lm_head = self._add_random(info, rank=3, seed=first_seed + 2, module=lm_head)
            chosen = replace(chosen, on_all_modules=[low_rank, high_rank], on_lm_head=[on_lm_head])
        self._probed = chosen.digests
        return chosen

    def alternatives(self, digest: str) -> dict[str, str]:
        """Return what a faulty sampler may have used in this adapter's place: descriptions, by digest."""
        descriptions = {other: f"another adapter, {other}" for other in self._probed}
        descriptions[""] = "the base model"

        adapter = self.get(digest) if digest else None
        lm_head = self._program.model.lm_head.name
        if isinstance(adapter, Adapter) and lm_head in adapter.lora_weights:
            other_weights = {module: weights for module, weights in adapter.lora_weights.items() if module != lm_head}
            without_head = self._add(replace(adapter, lora_weights=other_weights)) if other_weights else ""
            descriptions[without_head] = f"the adapter without its {lm_head} LoRA weights"
        descriptions.pop(digest, None)
        return descriptions

    def _add(self, adapter: Adapter) -> str:
        self._by_digest[adapter.digest] = adapter
        return adapter.digest

    def _add_random(self, info: ServerInfo, *, rank: int, seed: int, module: str) -> str:
        """Make an adapter that is not zero, on the target modules whose names contain `module`."""
        rank = min(rank, info.max_lora_rank)
        return self._add(hashed_adapter(self._program.lora_targets, rank, seed, [module]))

    def _is_readable(self, digest: str) -> bool:
        try:
            self.get(digest)
        except SamebitsError:
            return False
        return True
