"""The constants that decide bits. docs/arithmetic.md is the text that they belong to.

Changing one makes a new `VERSION`. Constants that only tune speed live beside their kernels.
"""

VERSION = 1

# Attention walks keys in blocks, restarts at every cut, and merges the pieces in order.
ATTENTION_BLOCK = 64
ATTENTION_CUT = 512
NO_SCORE = -(2.0**100)  # the running maximum before any key; finite, so that no difference is NaN

# 2^f on [-1/2, 1/2] is 1 + f (c1 + f (c2 + ...)): a minimax fit, highest power first.
EXP2_COEFFICIENTS = tuple(
    float.fromhex(text)
    for text in ("0x1.416b52p-13", "0x1.5f082ep-10", "0x1.3b2de0p-7", "0x1.c6af7cp-5", "0x1.ebfbdcp-3", "0x1.62e430p-1")
)
# Adding this rounds to an integer n, and leaves n + 127, a float32 exponent field, in the low bits.
ROUNDER = 1.5 * 2**23 + 127
EXP2_FLOOR = -127.0
EXP_LIMIT = 88.0
LOG2_E = (float.fromhex("0x1.715476p+0"), float.fromhex("0x1.4ae0c0p-26"))  # high and low parts
LN_2 = (float.fromhex("0x1.62e430p-1"), float.fromhex("-0x1.05c610p-29"))
LOG_COEFFICIENTS = (2 / 9, 2 / 7, 2 / 5, 2 / 3)  # of 2 atanh(s), highest power first
SQRT_HALF_BITS = 0x3F3504F3

# Gated DeltaNet sums over a key in this many interleaved lanes, and adds this under the root of a key's norm.
DELTA_LANES = 16
DELTA_EPS = 1e-6

AFFINITY_EPS = 1e-20  # added to the sum that normalises experts' weights

MASS_BITS = 40
TOP_P_BITS = 30
MAX_EXPERTS = 1024
MAX_VOCABULARY = 1 << 22  # so that a sum of masses fits an int64

# SplitMix64 (Steele, Lea and Flood, 2014).
HASH_STEP = 0x9E3779B97F4A7C15
HASH_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
