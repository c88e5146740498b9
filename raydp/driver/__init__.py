"""What each command does: planning trials, running them on the pool, and recording them."""
