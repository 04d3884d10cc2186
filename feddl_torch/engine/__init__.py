"""Engines train a cohort and yield its updates in blocks.

The sequential engine is the reference. The batched engine gives its results to rounding, or leaves a client to it.
"""
