"""Cell states that the spread does not measure: responders, and rare states with strong markers."""
