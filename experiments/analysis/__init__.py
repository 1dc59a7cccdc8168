"""Statistics and the leaderboard: numbers, and no prose."""
