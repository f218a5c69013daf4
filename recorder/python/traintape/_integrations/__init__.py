"""Support for other libraries, in one file for each."""
