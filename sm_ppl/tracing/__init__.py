"""A host's model as a pure function of its parameters and data, and its structure."""
