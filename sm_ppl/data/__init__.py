"""Data as users hold it, as arrays and as batches of rows."""
