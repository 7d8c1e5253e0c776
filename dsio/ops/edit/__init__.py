"""Updates, deletes from and compacts a stored dataset. Each edit rewrites only the fragments that it must."""
