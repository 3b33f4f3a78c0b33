"""Planning a package: analysing its graphs, rewriting them, and describing how to run them."""
