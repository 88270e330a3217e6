"""Compares what a fix declares with what the target's debug information says (docs/copies.md).

agreement.py   decides whether two types, or two signatures, are passed alike
checker.py     finds the declarations on both sides, and writes the messages
statics.py     finds the statics that a compiler has changed, with or without debug information
"""
