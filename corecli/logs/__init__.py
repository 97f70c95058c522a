"""From any trainer's log to a result."""
