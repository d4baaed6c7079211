"""Estimating functions, their roots and their covariances."""
