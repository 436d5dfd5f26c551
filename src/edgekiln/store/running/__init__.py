"""Runs a job, in a process of its own or in a worker that has the libraries loaded."""
