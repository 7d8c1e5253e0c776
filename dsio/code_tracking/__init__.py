"""Finding what the user's functions depend on beyond their own source: imported modules and global variables."""
