"""Records saves, writes and reads as plain data, finds the conflicts, and words the report."""
