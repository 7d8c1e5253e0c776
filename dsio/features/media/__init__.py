"""Pictures, sound and video: file kinds, decoding, and encoding of what exists only in memory."""
