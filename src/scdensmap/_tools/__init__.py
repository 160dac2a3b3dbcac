"""The public tools, one per module."""
