"""Markov chains over whole fields, and over single observations of many coordinates."""
