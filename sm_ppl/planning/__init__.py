"""The choice of route for a model and its data, and the checks along it."""
