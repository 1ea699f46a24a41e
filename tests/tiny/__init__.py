"""For a recipe that needs more than TINY, a module with `settings(env)`."""
