"""Writing results to AnnData, and reading them back."""
