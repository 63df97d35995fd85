"""The trainer: LoRA sessions on one base model, under FSDP2, behind gRPC."""
