"""A user's model as a pure function of its parameters and data."""
