"""What the `batch` commands are made of. None of it is public."""
