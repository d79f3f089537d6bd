"""What a job did, and what one will cost."""
