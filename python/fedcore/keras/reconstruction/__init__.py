"""Federated reconstruction, whose models have weights that never leave a client."""
