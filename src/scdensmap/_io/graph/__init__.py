"""Reading and validating a stored neighbor graph."""
