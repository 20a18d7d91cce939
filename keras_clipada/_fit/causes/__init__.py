"""Finds the cause of a NaN, by running a batch that has failed once more."""
