"""One report of how a model runs on a machine, which its owner can publish."""
