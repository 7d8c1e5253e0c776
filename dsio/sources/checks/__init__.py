"""Refuses or warns about data that a conversion would leave out."""
