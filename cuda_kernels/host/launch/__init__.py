"""Turns raw addresses and a schedule into kernel arguments, and queues the launch."""
