"""Reading and validating the inputs of `tl.project`."""
