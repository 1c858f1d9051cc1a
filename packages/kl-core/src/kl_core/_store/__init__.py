"""Bundles on disk: the cache, checksums and exports."""
