"""A second SGLang plugin, which breaks ours in the way that the file $BROKEN_BUILD names at the moment.

Each fault imitates a real serving bug. One sampler serves all of them, since a test switches faults through the file.
"""

import math
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import functional


def fault(owner, attribute, name):
    """While the fault `name` is on, calls of the method go to the decorated function, with the real method first."""

    def install(broken):
        real = getattr(owner, attribute)

        def switch(*args, **kwargs):
            if Path(os.environ["BROKEN_BUILD"]).read_text() == name:
                return broken(real, *args, **kwargs)
            return real(*args, **kwargs)

        setattr(owner, attribute, switch)

    return install


def register():
    """SGLang's entry point. The plugin's classes can be imported only now."""
    add_kernel_faults()
    add_head_faults()
    add_edit_faults()
    add_speculation_faults()
    add_reported_logprob_faults()
    add_adapter_faults()
    add_attention_faults()


def add_kernel_faults():
    from samebits.kernels.cpu import CpuKernels

    @fault(CpuKernels, "matmul", "batch-dependent product")
    def split_k_at_some_batch_sizes(real, self, x, weight, addend=None, scale=1.0, dtype=torch.bfloat16):
        rows, depth = x.shape
        is_plain_down_projection = depth == 150 and addend is None and scale == 1
        if not (is_plain_down_projection and 4 <= rows <= 7):
            return real(self, x, weight, addend, scale, dtype)
        halves = zip(x.chunk(2, dim=1), weight.chunk(2, dim=1), strict=True)
        return sum(real(self, x_half.contiguous(), weight_half.contiguous()) for x_half, weight_half in halves)

    @fault(CpuKernels, "swiglu", "SwiGLU rounded twice")
    def round_silu_too(real, self, gate_up):
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    @fault(CpuKernels, "swiglu", "NaN in a layer")
    def give_nan(real, *args, **kwargs):
        return real(*args, **kwargs) * math.nan


def add_head_faults():
    from samebits.kernels.cpu import CpuKernels
    from samebits.sglang_plugin.model import ExactModel

    @fault(ExactModel, "_logits", "bf16 head")
    def round_logits(real, *args, **kwargs):
        return real(*args, **kwargs).bfloat16().float()

    @fault(CpuKernels, "distribution", "temperature applied twice")
    def divide_again(real, self, logits, sampling):
        return real(self, logits.div_(sampling.temperature[:, None]), sampling)

    @fault(CpuKernels, "distribution", "top-p off by one token")
    def keep_one_more(real, self, logits, sampling):
        all_logprobs = self.logprobs(logits, real(self, logits, sampling), None)
        support_sizes = all_logprobs.isfinite().sum(dim=1).int()
        wider_top_k = torch.where(sampling.top_p < 1, support_sizes + 1, sampling.top_k)
        return real(self, logits, replace(sampling, top_k=wider_top_k, top_p=torch.ones_like(sampling.top_p)))

    @fault(CpuKernels, "draw", "biased draw")
    def take_lower_of_two_draws(real, self, logits, distribution, seeds, positions):
        right_draw = real(self, logits, distribution, seeds, positions)
        other_draw = real(self, logits, distribution, seeds + 1, positions)
        return torch.minimum(right_draw, other_draw)


def add_edit_faults():
    from sglang.srt.sampling.penalties import PenaltyStatePool

    from samebits.head.edits import Edits, Penalties

    @fault(Penalties, "apply", "presence penalty dropped")
    def leave_presence_out(real, self, logits):
        real(replace(self, presence=torch.zeros_like(self.presence)), logits)

    @fault(PenaltyStatePool, "reset_history", "penalties count the prompt")
    def begin_with_the_prompt(real, self, reqs):
        real(self, reqs)
        for req in reqs:
            if req.penalty_index is not None:
                self.pending_init[req.penalty_index] += req.origin_input_ids

    @fault(Edits, "apply", "stop tokens not held back")
    def forbid_nothing(real, self, logits):
        real(replace(self, forbidden=None), logits)

    @fault(Edits, "apply", "grammar leaks probability")
    def mask_softly(real, self, logits):
        """A finite mask, as some engines add. Its tokens are all but never drawn, but they keep some of the mass."""
        grammar = self.grammar
        real(replace(self, grammar=None), logits)
        if grammar is not None:
            logits[grammar.index] = logits[grammar.index] - 18 * grammar.mask


def add_speculation_faults():
    from samebits.sglang_plugin import edits
    from samebits.sglang_plugin.drafts import NO_DRAFT, Drafts

    @fault(Drafts, "accepted", "a wrong draft accepted")
    def take_the_first_draft_unseen(real, self, drawn):
        has_draft = self.tokens[:, 1] != NO_DRAFT
        return torch.maximum(real(self, drawn), 1 + has_draft)

    @fault(edits, "_penalties", "penalties do not count drafts")
    def count_only_recorded_tokens(real, batch, tables, drafts):
        penalties = real(batch, tables, drafts)
        return replace(penalties, counts=penalties.counts[:, :1])


def add_reported_logprob_faults():
    from samebits.sglang_plugin.sampler import ExactSampler

    def report(name, change):
        """`change` is given the right logprobs and their rows' positions."""

        @fault(ExactSampler, "forward", name)
        def change_logprobs(real, self, output, *args):
            tokens = real(self, output, *args)
            positions = args[-1]
            output.next_token_logprobs = change(output.next_token_logprobs, positions)
            return tokens

    def one_ulp_lower_at_position_249(logprobs, positions):
        return logprobs.where(positions != 249, logprobs.nextafter(logprobs - 1))

    report("one ulp at a late position", one_ulp_lower_at_position_249)
    report("NaN logprobs", lambda logprobs, _: logprobs * math.nan)
    report("infinite logprobs", lambda logprobs, _: logprobs - math.inf)
    report("zero logprobs", lambda logprobs, _: torch.zeros_like(logprobs))
    report("rounded logprobs", lambda logprobs, _: logprobs.half().float())


def add_adapter_faults():
    from sglang.srt.managers.req import Req

    from samebits.adapters.adapter import Adapter
    from samebits.batch import MixedLora
    from samebits.sglang_plugin.adapters import AdapterSlots

    loaded_so_far = []

    @fault(Adapter, "matmuls", "stale adapter")
    def always_serve_the_first_loaded(real, *args, **kwargs):
        loaded_so_far.append(real(*args, **kwargs))
        return loaded_so_far[0]

    @fault(Adapter, "matmuls", "dropped head adapter")
    def drop_lm_head(real, *args, **kwargs):
        return {name: term for name, term in real(*args, **kwargs).items() if name != "lm_head"}

    @fault(Req, "__init__", "stale cache")
    def share_prefix_cache_between_adapters(real, self, *args, **kwargs):
        real(self, *args, **kwargs)
        self.extra_key = None  # where the adapter enters the prefix cache's key

    @fault(AdapterSlots, "lora_by_request", "no adapters past 16 requests")
    def give_later_requests_the_base_model(real, *args):
        lora = real(*args)
        if not isinstance(lora, MixedLora):
            return lora
        slots = lora.slots.clone()
        slots[16:] = 0
        return MixedLora(lora.adapters, slots)


def decode_batch_size(sequences):
    """It is 0 in a prefill."""
    return len(sequences.positions) if sequences.starts is None else 0


def add_attention_faults():
    from samebits.kernels.cpu import CpuKernels

    @fault(CpuKernels, "attend", "decode leaves prefill")
    def see_only_96_keys_in_decode(real, self, queries, keys, values, sequences):
        if sequences.starts is None:
            sequences = replace(sequences, positions=sequences.positions.clamp(max=95))
        return real(self, queries, keys, values, sequences)

    @fault(CpuKernels, "attend", "chunks forget their past")
    def lose_last_row_of_later_chunks(real, self, queries, keys, values, sequences):
        result = real(self, queries, keys, values, sequences)
        out, _ = result
        if sequences.starts is not None and sequences.positions[0] >= 128:
            out[-1] = 0
        return result

    def drift(name, is_wrong):
        """`is_wrong` is given the batch's sequences and says, for each row or for all, whether it is a little off."""

        @fault(CpuKernels, "attend", name)
        def scale_wrong_rows(real, self, queries, keys, values, sequences):
            result = real(self, queries, keys, values, sequences)
            out, _ = result
            wrong_rows = torch.as_tensor(is_wrong(sequences)).expand(len(out))
            out[wrong_rows] *= 1.02
            return result

    def is_long_in_large_batch(sequences):
        return (sequences.positions >= 1024) & (decode_batch_size(sequences) >= 48)

    drift("another kernel from 24 requests on", lambda sequences: decode_batch_size(sequences) >= 24)
    drift("another kernel from 257 requests on", lambda sequences: decode_batch_size(sequences) >= 257)
    drift("a broken graph for 32 requests", lambda sequences: decode_batch_size(sequences) == 32)
    drift("attention drifts from position 768", lambda sequences: sequences.positions >= 768)
    drift("attention drifts from position 2048", lambda sequences: sequences.positions >= 2048)
    drift("long sequences drift in large batches", is_long_in_large_batch)
