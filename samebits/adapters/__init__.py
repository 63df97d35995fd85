"""LoRA adapters and full weights: their files, their digests, and the form that kernels read.

Each version of a policy is named by a digest of its values. The trainer publishes it, the sampler serves under that
name, and every rollout carries it.
"""

from samebits.adapters.adapter import Adapter, Version
from samebits.adapters.parsing import parse, read

__all__ = ["Adapter", "Version", "parse", "read"]
