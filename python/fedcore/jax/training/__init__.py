"""How the clients of a `from_jax` model train."""
