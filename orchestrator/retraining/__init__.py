"""The scheduled job: sweep, compare with the champion, promote."""
