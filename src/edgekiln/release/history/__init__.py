"""Keeps the record of what each release has shipped, and holds a new version against the shipped one."""
