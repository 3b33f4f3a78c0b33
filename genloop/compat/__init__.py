"""Other runtimes' interfaces, over genloop."""
