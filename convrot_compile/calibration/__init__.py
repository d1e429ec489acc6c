"""Calibration: samples of the layers' inputs in, smoothers and better codes out."""

from .api import calibrate

__all__ = ["calibrate"]
