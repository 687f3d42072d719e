"""The hierarchical softmax."""
