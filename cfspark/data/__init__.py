"""Id mappings, events, interactions, and user and item tables."""
