"""The HTML report: stored results as sentences, figures and tables for a reader without Python."""
