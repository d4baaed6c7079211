"""Refusing models and data on which score matching would be quietly wrong."""
