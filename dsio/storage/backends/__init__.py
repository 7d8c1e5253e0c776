"""Contains the storage backends. A new backend subclasses `RemoteBackend` and is listed in `schemes`."""
