"""Runs a pass over the clients a chunk at a time, on the quickest path that is open."""
