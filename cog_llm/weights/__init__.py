"""From a Hub id, a folder or a tarball to a folder that an engine can load."""
