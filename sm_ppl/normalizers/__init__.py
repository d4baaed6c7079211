"""Normalizing constants, by quadrature and from draws."""
