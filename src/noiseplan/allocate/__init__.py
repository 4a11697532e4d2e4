"""Allocators: they propose shapes, and never certify."""
