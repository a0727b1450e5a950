"""The Python state that a replay takes for granted: finding it, holding it and guarding it."""
