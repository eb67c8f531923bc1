"""Fine-tuning on conversations: their shapes, their templates, and which of their tokens are trained."""
