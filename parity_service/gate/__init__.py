"""The gate: it drives a live sampler with probes, replays the answers, and says where a build breaks."""
