"""The parity service: it replays rollouts, and judges them bit by bit."""
