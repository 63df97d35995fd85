"""The exact program: one model, kernel set and head for the trainer, the sampler and replay."""
