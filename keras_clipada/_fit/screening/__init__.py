"""What `ClipRows` does inside each step: it finds bad rows, and keeps them out."""
