"""What runs in the scheduler and the workers: plugins, jobs and data access. Private."""
