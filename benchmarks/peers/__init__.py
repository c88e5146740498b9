"""What raydp is measured against."""
