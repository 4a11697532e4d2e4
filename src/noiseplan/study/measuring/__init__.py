"""Runs plans under a description and its variants, and keeps what is finished."""
