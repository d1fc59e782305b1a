"""The softmax over the slots of each row."""
