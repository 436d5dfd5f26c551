"""Decides by content what to rebuild, and keeps results in a cache. It knows no stage and no ML library."""
