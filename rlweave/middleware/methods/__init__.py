"""Middleware that belong to one method, such as curiosity, hindsight or a shield."""
