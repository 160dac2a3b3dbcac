"""Positions, outlier flags and labels for query cells in a fixed reference embedding."""
