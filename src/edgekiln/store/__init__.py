"""Content keys, the object cache and DVC's files. Imports no ML library."""
