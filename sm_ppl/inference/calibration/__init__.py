"""From a loss to standard errors, and to a stand-in for the likelihood."""
