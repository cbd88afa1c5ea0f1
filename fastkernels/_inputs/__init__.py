"""Private: users' arguments, checked and brought to one form."""
