"""Compiled PyTensor Ops with gradients."""
