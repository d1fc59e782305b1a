"""What every other layer builds on: the two value types, ids, checks, failures and jaxprs."""
