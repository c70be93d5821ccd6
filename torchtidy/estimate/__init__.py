"""What each fix saves: by replay where it can be run, and else from the profile."""
