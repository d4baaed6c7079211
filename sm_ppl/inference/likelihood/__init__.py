"""Normalizers, and the true likelihood that they give."""
