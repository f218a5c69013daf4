"""The subscribers to events. Each file measures one thing, and every recording loads all files of this folder."""
