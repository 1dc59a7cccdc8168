"""What an optimizer knows of its model: the names and the roles of its variables."""
