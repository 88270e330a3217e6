"""Events: their types, their order, their text, and the spans that they form."""
