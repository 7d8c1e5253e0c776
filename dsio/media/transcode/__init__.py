"""Re-encodes images, audio and video for `--image`, `--audio` and `--video`."""
