"""The flags of speculative decoding: which are served, and what SGLang is given for them."""

import argparse
import os

from samebits.errors import InvalidInputError, UnsupportedError

NGRAM = "NGRAM"
MTP = "NEXTN"  # SGLang's name for a model's own multi-token prediction layer

_DRAFTER = "SAMEBITS_SGLANG_DRAFTER"  # the variable that tells SGLang's processes which of the two was asked for
_DEFAULT_WIDTHS = {NGRAM: 5, MTP: 4}  # a request's rows in a verify pass: its last token, and then the drafts
_MAX_WIDTH = 32
_ONLY_CHAINS = "a tree of drafts would move keys within attention's blocks, and so change bits"


def drafter_name() -> str | None:
    """Return the `--speculative-algorithm` that this server was started with, if any."""
    return os.environ.get(_DRAFTER) or None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--speculative-algorithm", "--speculative-algo", dest="algorithm", type=str.upper)
    parser.add_argument("--speculative-num-draft-tokens", dest="width", type=int)
    parser.add_argument("--speculative-num-steps", dest="drafts", type=int)
    parser.add_argument("--speculative-eagle-topk", dest="eagle_branches", type=int, default=1)
    parser.add_argument("--speculative-ngram-max-bfs-breadth", dest="ngram_branches", type=int, default=1)
    return parser


def _width(given: argparse.Namespace) -> int:
    width = given.width
    if width is None:
        width = _DEFAULT_WIDTHS[given.algorithm] if given.drafts is None else given.drafts + 1
    if given.drafts not in (None, width - 1):
        raise InvalidInputError(
            f"--speculative-num-draft-tokens {width} must be one more than --speculative-num-steps {given.drafts}"
        )
    if not 2 <= width <= _MAX_WIDTH:
        raise InvalidInputError(f"--speculative-num-draft-tokens must be from 2 to {_MAX_WIDTH}, not {width}")
    return width


def set_up(arguments: list[str]) -> list[str]:
    """Check the flags of speculation among `arguments`, choose the drafter, and return all arguments for SGLang.

    SGLang is always told NGRAM. That is its schedule for drafts that need no model runner of its own.
    """
    given, others = _parser().parse_known_args(arguments)
    os.environ[_DRAFTER] = given.algorithm or ""
    if given.algorithm is None:
        return arguments
    if given.algorithm not in _DEFAULT_WIDTHS:
        raise UnsupportedError(
            f"SGLang's --speculative-algorithm {given.algorithm} is refused: the plugin drafts only with {NGRAM}, "
            f"or with {MTP} from the MTP layer in a Qwen3.5 checkpoint"
        )
    if given.eagle_branches != 1:
        raise UnsupportedError(f"SGLang's --speculative-eagle-topk {given.eagle_branches} is refused: {_ONLY_CHAINS}")
    if given.ngram_branches != 1:
        raise UnsupportedError(
            f"SGLang's --speculative-ngram-max-bfs-breadth {given.ngram_branches} is refused: {_ONLY_CHAINS}"
        )
    for argument in others:
        if argument.startswith("--speculative-"):
            flag = argument.partition("=")[0]
            raise UnsupportedError(f"SGLang's {flag} is refused: the plugin's drafters have no such setting")
    width = _width(given)
    return [
        *others,
        f"--speculative-algorithm={NGRAM}",
        f"--speculative-num-draft-tokens={width}",
        f"--speculative-num-steps={width - 1}",
        "--speculative-ngram-max-bfs-breadth=1",
    ]
