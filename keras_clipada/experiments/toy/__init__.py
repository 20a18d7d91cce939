"""The demo, and the paper's one-dimensional problems."""
