"""Text to tokens: the encoder and its kernels, sentences and words."""
