"""The names that the plugin adds to SGLang's HTTP interface. The plugin and its client both read them from here."""

# The stamp says which program, adapter and settings made a response. This is its key in the response's `meta_info`,
# and the key of the server's own description in the internal states of `/server_info`.
STAMP = "samebits"

# Each of these three is a flag in a request's `custom_params`, and then a key in `meta_info` with one entry a token.
# The token's sampling support, or an empty list if that is large.
KEPT_SETS = "samebits_kept_sets"
# The batch that drew the token: its requests, its different adapters, and this request's forward passes so far.
TRACE = "samebits_trace"
# The forward passes that led to the token, each with `positions` and `rows` of digests, the first with `operations`.
DIGESTS = "samebits_digests"

# These two keys of `meta_info` have a set of tokens for each token. A set's first entry is its compressed bitmask in
# base64, and a later one is its index among the distinct sets. An entry of -1 stands for no set.
# With a grammar: the tokens that it allowed.
ALLOWED_TOKENS = "samebits_allowed_tokens"
# With `KEPT_SETS`: the sampling supports that are too large for a list.
LARGE_KEPT_SETS = "samebits_large_kept_sets"

# A flag in `custom_params`. A sampler that speculates gives this request no drafts, and so one token in each pass.
NO_DRAFTS = "samebits_no_drafts"

FLAGS = (KEPT_SETS, TRACE, DIGESTS, NO_DRAFTS)
NOTES = (KEPT_SETS, TRACE, DIGESTS, ALLOWED_TOKENS, LARGE_KEPT_SETS)
MAX_KEPT_SET = 4096  # the most tokens in such a list
ADAPTER_ROUTE = "/samebits/adapters/{digest}"  # PUT loads an adapter, DELETE unloads it, and HEAD asks for it
# In SGLang's answer to a request for an adapter that it lacks, or that was evicted just as the request came.
_MISSING_ADAPTER_PHRASES = ("never been loaded", "Failed to implicitly load LoRA adapter")


def says_adapter_is_missing(error_message: str) -> bool:
    """Say whether a sampler refused a request only because the adapter has to be uploaded."""
    return any(phrase in error_message for phrase in _MISSING_ADAPTER_PHRASES)
