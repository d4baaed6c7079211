"""What the verbs return: fits and ArviZ data."""
