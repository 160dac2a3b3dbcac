"""Per-gene tests of biological spread, and each gene's contribution to the overall difference."""
