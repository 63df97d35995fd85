"""The trainer's samplers: publishing to all of them, and sampling on the least busy."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from samebits.errors import PreconditionError, UnavailableError
from samebits.kernels.rules import HASH_STEP
from samebits.serving.adapter_store import AdapterStore
from samebits.serving.sampler_client import Generated, Request, SamplerClient
from samebits_client import Fingerprint, SamplingParams


def _seed_of(sample: int, seed: int | None) -> int | None:
    """Far from the small seeds that users count up by hand. The first sample keeps the given one."""
    return None if seed is None else (seed + sample * HASH_STEP + 2**63) % 2**64 - 2**63


class Samplers:
    def __init__(self, clients: Sequence[SamplerClient], store: AdapterStore, fingerprint: Fingerprint) -> None:
        self._load = dict.fromkeys(clients, 0)
        self._store, self._fingerprint = store, fingerprint

    async def publish(self, digest: str, data: bytes) -> None:
        """Returns once the adapter serves on every sampler that is up. The others get it when they are next used."""
        results = await asyncio.gather(*(client.upload(digest, data) for client in self._load), return_exceptions=True)
        failures = [result for result in results if isinstance(result, BaseException)]
        for failure in failures:
            if len(failures) == len(results) or not isinstance(failure, UnavailableError):
                raise failure

    async def sample(
        self, adapter: str, prompt: Sequence[int], count: int, params: SamplingParams, prompt_logprobs: bool
    ) -> list[Generated]:
        if not self._load:
            raise PreconditionError("this trainer has no sampler; start it with --sampler URL")
        if adapter:
            self._store.use(adapter)
        requests = [
            Request(prompt, replace(params, seed=_seed_of(i, params.seed)), adapter, prompt_logprobs and i == 0)
            for i in range(count)
        ]
        candidates = sorted(self._load, key=self._load.__getitem__)
        while True:
            client = candidates.pop(0)
            self._load[client] += count
            try:
                results = await client.generate(requests, self._store.read)
                break
            except UnavailableError:
                if not candidates:
                    raise
            finally:
                self._load[client] -= count
        for rollout in (result.rollout for result in results):
            if rollout.fingerprint and (differences := rollout.fingerprint.differences(self._fingerprint)):
                raise PreconditionError(
                    f"program mismatch between the sampler at {client.public_url} and this trainer: its {differences}"
                )
            if rollout.adapter_digest != adapter:
                raise PreconditionError(
                    f"version mismatch: the sampler at {client.public_url} used the adapter '{rollout.adapter_digest}'"
                )
        return results
