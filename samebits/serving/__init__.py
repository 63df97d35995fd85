"""What the trainer and the parity service share: the gRPC server, stored adapters, and the way to SGLang."""
