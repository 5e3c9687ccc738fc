"""Keras 2 and 3 models, read from their configuration without importing Keras."""
