"""The PyTorch plumbing that attacks and fitting share: differentiable pasting and detecting, and the training loop."""
