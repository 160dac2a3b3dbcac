"""Compiled loops. They take plain arrays, allocate no memory and do not validate their input."""
