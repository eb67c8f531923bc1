"""Makes a transformers model keep packed documents apart, and proves that it does."""
