"""Hides TensorFlow, which Keras would spend seconds importing on any backend."""

raise ModuleNotFoundError("No module named 'tensorflow'", name="tensorflow")
