"""Load-time rewrites. Each is applied only where following the graph proves its pattern."""
