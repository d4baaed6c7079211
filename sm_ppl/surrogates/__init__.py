"""What stands in for the log likelihood of the scored sites, and the posterior that it gives."""
