"""`explain`: whether a training step costs the batch or the table, and why.

`trace.py` lists the step's operations, `flow.py` follows each table through them, `compiled.py`
looks for copies in the compiled program, and `causes.py` puts what they find into words.
"""
