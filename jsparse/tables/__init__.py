"""What a table can be besides one array."""
