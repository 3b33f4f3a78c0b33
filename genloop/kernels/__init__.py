"""genloop's own decode kernels: their source, and the code that turns a step program into launches.

`schedule` decides which launch computes what, `jobs` writes each launch's kernel from the templates
in `source/`, and `library` compiles them. `gpu` is their interface to a GPU's driver.
"""
