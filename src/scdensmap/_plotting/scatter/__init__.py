"""The parts of the scatter plot of an embedding."""
