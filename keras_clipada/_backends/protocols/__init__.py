"""What each backend supplies, in files of the same names."""
