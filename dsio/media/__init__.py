"""Detects, decodes, encodes and transcodes images, audio and video."""
