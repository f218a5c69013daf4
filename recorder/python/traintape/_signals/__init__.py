"""The subscribers to events. Each file measures one thing and records it."""
