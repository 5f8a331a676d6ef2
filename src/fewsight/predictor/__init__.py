"""Joins an encoder, a head and a decision rule into the model that users keep."""
