"""Traced functions as protocol buffers: reading, editing and joining them."""
