"""The neighbor graph: search, affinities, radii, repair and coarsening."""
