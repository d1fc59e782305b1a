"""The largest or smallest message of each row, and its derivatives."""
