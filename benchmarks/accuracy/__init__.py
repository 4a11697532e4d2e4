"""What plans gain over the best that a user could otherwise do."""
