"""Estimators of the spread of one unit of cells."""
