"""Reading a package: which files make it up, and what its configuration says."""
