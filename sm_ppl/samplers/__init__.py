"""Markov kernels, the one driver that runs them, and the samplers that are built on it."""
