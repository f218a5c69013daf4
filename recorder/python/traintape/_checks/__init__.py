"""The active checks. Each runs the model in a sandbox, and leaves it as it was."""
