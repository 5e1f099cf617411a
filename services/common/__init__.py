"""What two or more services share: settings, logs, links and processes."""
