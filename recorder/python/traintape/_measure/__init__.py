"""Turns tensors into readings, on the host or on their device."""
