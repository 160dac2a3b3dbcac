"""The optimizer, the methods' forces and the density objectives."""
