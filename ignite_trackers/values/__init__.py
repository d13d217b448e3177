"""What is logged: records, numbers, media and their encoding."""
