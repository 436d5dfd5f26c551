"""Works around libraries that several layers use. Each workaround has a test that shows it is still needed."""
