"""From files to batches: reading, filtering, splitting and sampling."""
