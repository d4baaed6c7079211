"""Training networks by minibatch."""
