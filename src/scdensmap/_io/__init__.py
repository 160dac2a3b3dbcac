"""Conversion from AnnData to validated records, and from results back to AnnData."""
