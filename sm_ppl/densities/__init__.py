"""Unnormalized densities: their contract, and those that need no model behind them."""
