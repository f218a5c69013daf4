"""Training runs that real libraries drive, healthy and mistaken, by which the analyzer is measured."""
