"""The likelihood of fields and single observations, their use as priors, and draws from them."""
