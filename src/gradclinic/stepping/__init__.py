"""Runs a cell line by line, and keeps what memory looked like after each. It needs no tracer."""
