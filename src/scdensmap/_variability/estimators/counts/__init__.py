"""The estimator of biological spread from UMI counts."""
