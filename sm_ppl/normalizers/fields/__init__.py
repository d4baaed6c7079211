"""log Z of a whole field or a single observation, as a function of the parameters."""
