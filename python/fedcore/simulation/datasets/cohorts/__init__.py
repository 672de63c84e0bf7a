"""Drawing a round's clients, and the batches that each of them gives."""
