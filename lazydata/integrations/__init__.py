"""Adapters for training frameworks. Each imports its framework, so import only the one you use."""
