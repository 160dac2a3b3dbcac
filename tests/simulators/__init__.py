"""Simulated data with known ground truth, for the tests and the benchmarks."""
