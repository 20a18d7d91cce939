"""One batch, from its gradients to the new weights. Start at `step.py`."""
