"""TensorFlow: the sum over replicas, then an XLA function on each device."""
