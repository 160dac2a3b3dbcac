"""Estimators and tests of variability. They return status codes, not messages."""
