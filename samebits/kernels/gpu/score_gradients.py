"""The buffer in which attention's backward pass keeps the gradients of the scores between its two kernels.

It holds one rectangle of each sequence's scores: a *band* of keys, by a *span* of queries. Its shape is
[key blocks of the band, heads, score rows, keys of a block], and it is filled from the diagonal down.

In a prefix tree, a block of keys is filled only down to its last reader. A second buffer, the *block ends*, then holds
the position after that reader, as int32 [key blocks of the band, sequences].
"""

import triton
import triton.language as tl


def score_row_count(rows: int, *, sequence_count: int, span_queries: int) -> int:
    """Return how many score rows a batch needs. No sequence takes more than one span's."""
    return min(rows, sequence_count * span_queries)


@triton.jit
def score_row_of_position_0(
    sequence: tl.tensor, sequence_start: tl.tensor, span_start: tl.tensor, span_end: tl.tensor
) -> tl.tensor:
    """Return what to add to the position of a sequence's query, within the span, to get its score row."""
    rows_of_earlier_sequences = tl.minimum(sequence_start, sequence.to(tl.int64) * (span_end - span_start))
    return rows_of_earlier_sequences - span_start
