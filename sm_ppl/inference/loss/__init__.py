"""The loss of a model over its rows, and its derivatives."""
