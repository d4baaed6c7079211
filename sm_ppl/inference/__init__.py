"""Point fits, calibration, posteriors and predictions."""
