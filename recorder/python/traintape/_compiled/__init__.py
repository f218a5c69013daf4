"""Looks inside `torch.compile`: what a graph holds is planned as it is compiled, and read as it runs."""
