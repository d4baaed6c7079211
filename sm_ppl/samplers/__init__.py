"""Markov kernels, and the adaptation that tunes them."""
