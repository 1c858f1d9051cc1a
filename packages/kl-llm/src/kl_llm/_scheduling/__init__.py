"""Serves many requests with one model: the scheduler, the cache's pages, and the calls on the device."""
