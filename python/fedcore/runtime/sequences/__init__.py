"""Clients' sequences in one form: a table of rows, the rows of each client, and shared steps."""
