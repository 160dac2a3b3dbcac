"""The inputs of the variability tools, and the text of their notes."""
