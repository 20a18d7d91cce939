"""All that reaches a user's file: variables, their layout, and the config."""
