"""The biological spread around each cell, from patches of the neighbor graph."""
