"""Plots of stored results, one public function per file."""
