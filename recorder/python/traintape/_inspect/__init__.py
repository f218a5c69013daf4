"""Reads the program's objects, frames and autograd graphs, without running any of its code."""
