"""Resolving the inputs of the tools that compute or score an embedding."""
