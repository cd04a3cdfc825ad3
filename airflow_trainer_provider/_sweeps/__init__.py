"""What a sweep tries and how it ranks its trials. Pure, so that its tasks and its page judge alike."""
