"""Users' arrays, frames and data sets as tables of rows, grouped by client."""
