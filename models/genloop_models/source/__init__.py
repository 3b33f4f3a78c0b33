"""Finding a model: from a folder, a graph file or a Hub id to a package on disk."""
