"""Statistical tests between units, and their result tables."""
