"""genloop's fused decode kernels, and the code that generates and launches them.

The input is a `StepProgram`, which lists the vector operations that a model runs for one token.
`schedule` assigns those operations to kernel launches. `jobs` generates each launch's kernel from
the C++ templates in `source/`. `library` compiles the kernels, and `gpu` is the interface to the
GPU driver.
"""
