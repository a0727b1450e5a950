"""A run on disk: its folder, the formats of its files, and whether it may be resumed."""
