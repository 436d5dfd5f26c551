"""Works out a job's key from its code, inputs and settings, and keeps the records of its runs."""
