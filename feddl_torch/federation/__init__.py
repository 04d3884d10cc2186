"""Federations move work to clients and results back. They know nothing of privacy."""
