"""Each protocol's requests as a `Call`, and its replies from chunks and results."""
