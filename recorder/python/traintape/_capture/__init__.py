"""The sources of events: module calls, backward passes, optimizer steps, loaders and loss functions."""
