"""What the plugin adds to SGLang's HTTP interface. docs/sampler.md describes it."""

STAMP = "samebits"  # the key in a response's `meta_info`, and in `/server_info`'s internal states
KEPT_SETS = "samebits_kept_sets"  # the flag in a request's `custom_params`, and the key in `meta_info`
MAX_KEPT_SET = 4096
ADAPTER_ROUTE = "/samebits/adapters/{digest}"
UNKNOWN_ADAPTER = "never been loaded"  # in SGLang's answer to a request for an adapter that it lacks
