"""Conform new data to a fitted schema, so that a value has one meaning in fitting, updating and scoring."""
