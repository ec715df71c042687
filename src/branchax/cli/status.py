"""The command's exit statuses, besides 0."""

REFUSED = 2
INTERRUPTED = 130
