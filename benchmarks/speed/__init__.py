"""The cases of run.py. Each is a function of text arguments that returns a row of figures."""
