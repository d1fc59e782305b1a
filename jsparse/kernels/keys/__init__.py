"""A hash table from keys to rows, and the first weights of a row that gets a new key."""
