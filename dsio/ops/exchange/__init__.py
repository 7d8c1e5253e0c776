"""Passes rows and hashes from units to later stages, through files in the output and never through the driver."""
