"""Training scripts as a library's users write them. None imports traintape.

Each has `train(logs, **settings)`, which passes the settings on to its library and returns an error on held-out data.
"""
