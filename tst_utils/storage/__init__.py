"""Atomic files, versioned records and the cache."""
