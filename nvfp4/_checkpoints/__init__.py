"""Reads, checks and writes safetensors checkpoints, without torch."""
