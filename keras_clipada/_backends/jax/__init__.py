"""JAX: the caller's `jit` compiles the step and sums the gradients of its shards."""
