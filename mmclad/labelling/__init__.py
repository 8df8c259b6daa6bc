"""Turns what teachers find into labels: calibration, fusion, tracks, and the folder that holds the result."""
