"""How units hand rows and hashes to later stages: through files in the output, and never through the driver."""
