"""Allocators: they propose schedules, and never certify."""
