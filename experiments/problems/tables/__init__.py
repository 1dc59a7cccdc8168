"""Problems from users' tables."""
