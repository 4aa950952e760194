"""Every public op and model call beside plain JAX, on shapes that nothing was tuned for."""
