"""Several ranks: what the trainer, the parity service and the sampler share. docs/parallelism.md has the layouts."""
