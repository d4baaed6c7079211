"""Sparse pairwise graphs. The solvers work in NumPy, on statistics that the back end has differentiated."""
