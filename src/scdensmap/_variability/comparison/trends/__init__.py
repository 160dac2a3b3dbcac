"""The spread of one arm along a numeric predictor: its tests, its curve and its maximum."""
