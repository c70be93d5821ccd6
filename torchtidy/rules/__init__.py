"""What a pattern is, how patterns are found and chosen, and how their matches become causes."""
