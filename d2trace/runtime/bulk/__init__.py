"""Many images: files, streams, results, resuming and Ray."""
