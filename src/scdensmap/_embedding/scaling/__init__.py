"""Measuring group widths, and warping an embedding to match them."""
