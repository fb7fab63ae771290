"""Pure kernels on arrays. Each handles one episode or one class, and works under `jit` and `vmap`."""
