"""Computing an embedding from a graph, scaling its groups and scoring it."""
