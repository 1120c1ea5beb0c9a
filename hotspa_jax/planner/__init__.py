"""Predicts what work costs. Needs no devices."""
