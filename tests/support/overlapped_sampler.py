"""`overlapped_sampler.py sampler serve --model M --port P -- FLAGS`: a CPU sampler with SGLang's overlap scheduler.

That scheduler launches a step before it has read the previous one's tokens. The launcher leaves it on only for a GPU.
So does SGLang when it speculates, and with it the prefix cache's snapshots of recurrent states.
"""

import argparse
import os
import sys
import tempfile

from samebits.sglang_plugin import ADMIN_KEY, SPOOL, SWITCH, launcher, server


def schedule_as_on_a_gpu():
    from sglang.srt.arg_groups import mamba_hook, speculative_hook

    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True


if __name__ == "__main__":
    separator = sys.argv.index("--")
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("--port")
    parser.add_argument("--adapter", action="append", default=[])
    parser.add_argument("--admin-key", default="")
    given, _ = parser.parse_known_args(sys.argv[1:separator])

    server._CPU_FLAGS = tuple(flag for flag in server._CPU_FLAGS if flag != "--disable-overlap-schedule")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {**launcher.environment(scratch), SWITCH: "1", SPOOL: scratch, ADMIN_KEY: given.admin_key}
        address = ["--host", "127.0.0.1", "--port", given.port]
        flags = [*launcher._adapter_flags(given.adapter), "--device", "cpu", *sys.argv[separator + 1 :]]
        server._set_up_for_machine(flags)
        schedule_as_on_a_gpu()
        server.main(["--model-path", given.model, *address, *flags])
