"""What `RobustNormalization.adapt` learns about columns, with NumPy alone."""
