"""Which jobs exist, which are due, and how one runs. Imports no ML library."""
