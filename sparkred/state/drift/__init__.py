"""Detect how a batch differs from the table that the model was fitted on, at a cost independent of the table's size."""
