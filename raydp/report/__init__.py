"""What people read: progress, tables and verdicts."""
