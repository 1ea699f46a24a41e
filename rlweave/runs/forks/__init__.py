"""A recipe's source as one file: a fork to edit, or a script."""
