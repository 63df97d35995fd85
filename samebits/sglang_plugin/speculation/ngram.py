"""Drafts by n-gram lookup: what followed the same few tokens last time, in any prompt or output.

It pays where a model copies from its prompt, or where the samples of a group share phrases. SGLang's own lookup builds
trees, and is C++ that has to be compiled on the serving machine.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from typing_extensions import override

from samebits.sglang_plugin.speculation.drafter import Drafter, Progress

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch

# These tune only speed.
_ORDERS = (12, 6, 3, 2, 1)  # the lengths of the n-grams, in the order in which they are tried
_LONGEST = max(_ORDERS)
_PROMPT_TOKENS = 4096  # so many at a prompt's end are learned
_GENERATION_ENTRIES = 1 << 19

_WHOLE_RUN = 1 << 40  # sets the key of a whole run apart from that of an equal n-gram


class NgramTable:
    """Maps each n-gram's hash to the token that last followed it. A collision only costs a draft.

    A `scope` keeps some entries apart from all others. The table has two generations. When the newer is full, the
    older is dropped.
    """

    def __init__(self) -> None:
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def learn(self, tokens: Sequence[int], count: int, *, scope: int) -> None:
        """Note what precedes each of the last `count` of these tokens."""
        if len(self._newer) > _GENERATION_ENTRIES:
            self._older = self._newer
            self._newer = {}
        run = tuple(tokens)
        for order in _ORDERS:
            for index in range(max(order, len(run) - count), len(run)):
                self._newer[hash(run[index - order : index]) ^ scope] = run[index]

    def learn_once(self, tokens: Sequence[int], *, scope: int) -> None:
        """Learn all these tokens, unless that was done lately. The samples of a group all bring the same prompt."""
        key = hash(tuple(tokens)) ^ scope ^ _WHOLE_RUN
        if key not in self._newer:
            self.learn(tokens, len(tokens), scope=scope)
            self._newer[key] = 0

    def continuation(self, tokens: Sequence[int], count: int, *, scope: int) -> list[int]:
        """Return up to `count` tokens that may follow these."""
        run = tuple(tokens)
        for _ in range(count):
            follower = self._follower(run, scope)
            if follower is None:
                break
            run = (*run, follower)
        return list(run[len(tokens) :])

    def _follower(self, run: tuple[int, ...], scope: int) -> int | None:
        for order in _ORDERS:
            key = hash(run[-order:]) ^ scope
            follower = self._newer.get(key, self._older.get(key))
            if follower is not None:
                return follower
        return None


class NgramDrafter(Drafter):
    """Requests learn from each other if they have the same `cache_salt`, just as they then share the prefix cache."""

    def __init__(self) -> None:
        self._table = NgramTable()
        self._learned_lengths: WeakKeyDictionary[Req, int] = WeakKeyDictionary()  # of each request's output

    @override
    def propose(self, batch: ScheduleBatch, requests: Sequence[Progress], count: int) -> list[list[int]]:
        return [self._propose_for(request, count) for request in requests]

    def _propose_for(self, request: Progress, count: int) -> list[int]:
        req = request.req
        scope = zlib.crc32((req.cache_salt or "").encode(errors="replace"))
        if req not in self._learned_lengths:
            self._table.learn_once(req.origin_input_ids[-_PROMPT_TOKENS:], scope=scope)
        new_tokens = max(0, request.output_length - self._learned_lengths.get(req, 0))
        self._learned_lengths[req] = request.output_length
        tokens = request.last_tokens(new_tokens + _LONGEST)
        self._table.learn(tokens, new_tokens, scope=scope)
        return self._table.continuation(tokens[-_LONGEST:], count, scope=scope)

    @override
    def forget(self) -> None:
        self._table = NgramTable()
        self._learned_lengths.clear()
