"""What every layer may use: errors, tools for kernels, random numbers, buffers, values and terminal text."""
