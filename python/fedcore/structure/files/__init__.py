"""Checkpoints on disk. Each format has a reader, which is imported when it is first needed."""
